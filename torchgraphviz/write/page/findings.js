// Findings, in their own list and in the panel.

import { appendLazily, byId, fill, html } from "./dom.js";
import { model } from "./model.js";
import { nodeLink } from "./route.js";

function findingElement(finding) {
  const isModuleNews = finding.module && !finding.name.startsWith(`${finding.module}.`);
  return html(
    "article",
    { class: `finding ${finding.severity}` },
    html(
      "div",
      {},
      html("span", { class: `tag ${finding.severity}` }, finding.severity),
      " ",
      html("b", {}, finding.rule),
      " ",
      finding.id && nodeLink(finding.id, finding.name),
      isModuleNews && html("span", { class: "muted" }, ` in ${finding.module}`),
    ),
    html("p", {}, finding.message),
    finding.source && html("code", {}, finding.source),
  );
}

export const findingList = (findings) => appendLazily(html("div", {}), findings, findingElement);

export function showFindings() {
  const none = html("p", { class: "muted" }, "The checks found nothing.");
  fill(byId("findings"), model.findings.length ? findingList(model.findings) : none);
}
