// Findings, in their own list and in the panel.

import { ID_COLUMN, METHOD_COLUMN, SEVERITY_WORDS, textColumn } from "./columns.js";
import { appendLazily, byId, fill, html, muted, section } from "./dom.js";
import { listSetting, listView, setListSetting } from "./list.js";
import { findingsIn, methodOf, model } from "./model.js";
import { listAddress, nodeLink } from "./route.js";
import { counted, tally } from "./text.js";

const GROUPINGS = ["rule", "module", "severity", "none"];
const MOST_SHOWN_OPEN = 30;
const MOST_IN_PANEL = 5;

const severityTag = ({ severity }) => html("span", { class: `tag ${severity}` }, severity);

function findingElement(finding) {
  const isModuleNews = finding.module && !finding.name.startsWith(`${finding.module}.`);
  const where = [isModuleNews && finding.module, methodOf(finding.id)].filter(Boolean).join(", ");
  return html(
    "article",
    { class: `finding ${finding.severity}` },
    html(
      "div",
      {},
      severityTag(finding),
      " ",
      html("b", {}, finding.rule),
      " ",
      finding.id && nodeLink(finding.id, finding.name),
      where && muted(` in ${where}`),
    ),
    html("p", {}, finding.message),
    finding.source && html("code", {}, finding.source),
  );
}

const findingList = (findings) => appendLazily(html("div", {}), findings, findingElement);

export function findingSection(findings) {
  return section("Findings", findings.length > 0 && findingList(findings));
}

/** A level with many findings counts them by rule, and leads to the list for the rest. */
export function findingDigest(findings, level) {
  if (findings.length <= MOST_IN_PANEL) return findingSection(findings);
  const alike = Map.groupBy(findings, ({ severity, rule }) => `severity=${severity} rule=${rule}`);
  const lines = [...alike].map(([filter, [first, ...others]]) => {
    const link = html("a", { href: listAddress("findings", filter, level) }, first.rule);
    return html(
      "div",
      { class: "line" },
      severityTag(first),
      link,
      muted(`× ${others.length + 1}`),
    );
  });
  return section("Findings", lines);
}

function groupElement(name, findings, isOpen) {
  const tags = tally(findings.map((finding) => finding.severity)).map(([severity, count]) => {
    const words = counted(count, severity === "info" ? "note" : severity);
    return html("span", { class: `tag ${severity}` }, words);
  });
  const summary = html("summary", {}, html("b", {}, name || "no module"), tags);
  const group = html("details", { open: isOpen }, summary, isOpen && findingList(findings));
  group.ontoggle = () => {
    if (group.children.length === 1) group.append(findingList(findings));
  };
  return group;
}

const grouping = () => (GROUPINGS.includes(listSetting("group")) ? listSetting("group") : "rule");

function drawFindings(scroller, findings, notes) {
  if (listSetting("group") && listSetting("group") !== grouping()) {
    notes.push(`Findings cannot be grouped by “${listSetting("group")}”.`);
  }
  if (!model.findings.length) return fill(scroller, html("p", {}, "The checks found nothing."));
  if (grouping() === "none") return fill(scroller, findingList(findings));
  const groups = [...Map.groupBy(findings, (finding) => finding[grouping()])];
  const isOpen = findings.length <= MOST_SHOWN_OPEN || groups.length === 1;
  const build = ([name, alike]) => groupElement(name, alike, isOpen);
  return fill(scroller, appendLazily(html("div", {}), groups, build));
}

const showFindingList = listView({
  noun: "finding",
  example: "severity=error layers.3",
  columns: [
    ID_COLUMN,
    ...["severity", "rule", "name", "module", "message", "source"].map((name) => textColumn(name)),
    METHOD_COLUMN,
  ],
  keywords: new Map(SEVERITY_WORDS),
  allRows: () => model.findings.map((finding) => ({ ...finding, method: methodOf(finding.id) })),
  idsIn: (part) => findingsIn(part).map((finding) => finding.id),
  draw: drawFindings,
});

export function showFindings() {
  byId("group").value = grouping();
  showFindingList();
}

fill(
  byId("group"),
  GROUPINGS.map((name) => html("option", {}, name)),
).onchange = ({ target }) => setListSetting("group", target.value);
