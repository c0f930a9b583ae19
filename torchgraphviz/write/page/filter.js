// Reads a filter, such as `(int4 or int8) not bias scale > 0.1`, or says what it did not understand.

import {
  allOf,
  columnCalled,
  comparison,
  FilterError,
  numberIn,
  wordCondition,
} from "./conditions.js";

// Brackets are part of a word in a shape, and so are the parentheses of `per-channel(0)`.
const TOKEN =
  /["“](?<quoted>[^"”]*)(?<closed>["”])?|(?<sign>[<>=!]=|[<>=≤≥≠])|(?<bracket>[()])|(?<word>(?:\[[^\]]*\]|\([\d×x]+\)|!(?!=)|[^\s()<>=!"“≤≥≠])+)/g;
const SIGN_SPELLINGS = { "==": "=", "≤": "<=", "≥": ">=", "≠": "!=" };
const OPERATORS = new Map(
  Object.entries({ or: "or", "|": "or", "||": "or", and: "and", "&&": "and", not: "not" }),
);

function wordTokens(word, list) {
  if (!word) return [];
  // A block's sides are shown as `(1×32)`, which few keyboards can type.
  const typed = word.replace(/\([\dx]+\)/, (sides) => sides.replaceAll("x", "×"));
  if (typed !== word) return wordTokens(typed, list);
  if (OPERATORS.has(word.toLowerCase())) return [{ kind: OPERATORS.get(word.toLowerCase()), word }];
  if (/^[-!](?![\d.])/.test(word) && numberIn(word) === undefined) {
    return [{ kind: "not", word: word[0] }, ...wordTokens(word.slice(1), list)];
  }
  // A colon compares only after a column's name, since `model.py:12` has one too.
  const [, name, value] = /^(\w+):(.*)$/.exec(word) ?? [];
  if (!name || !columnCalled(name, list)) return [{ kind: "word", word }];
  const start = [
    { kind: "word", word: name },
    { kind: "sign", word: ":" },
  ];
  return value ? [...start, { kind: "word", word: value }] : start;
}

function tokensOf(text, list) {
  return [...text.replaceAll("−", "-").matchAll(TOKEN)].flatMap(({ groups }) => {
    const { quoted, closed, sign, bracket, word } = groups;
    if (quoted !== undefined && !closed) throw new FilterError("A quotation is not closed.");
    if (quoted !== undefined) return { kind: "word", word: quoted, isQuoted: true };
    if (sign) return { kind: "sign", word: SIGN_SPELLINGS[sign] ?? sign };
    if (bracket) return { kind: bracket, word: bracket };
    return wordTokens(word, list);
  });
}

/** A test of a row. Text that rows hold, such as `=SUM(A1)`, is found though it is no filter. */
export function parseFilter(text, list) {
  try {
    return parsed(text, list);
  } catch (error) {
    if (!(error instanceof FilterError)) throw error;
    const test = wordCondition(text.trim(), true, { ...list, notes: [] });
    if (!/\w/.test(text) || !list.rows.some(test)) throw error;
    list.notes.push("It was looked for as text.");
    return test;
  }
}

/** `not` binds tightest, then `and`, which may be left out, and then `or`. */
function parsed(text, list) {
  const tokens = tokensOf(text, list);
  let last;
  function take(kind) {
    if (tokens[0]?.kind !== kind) return undefined;
    last = tokens.shift();
    return last;
  }
  function unexpected() {
    if (tokens.length)
      return new FilterError(`“${tokens[0].word}” is out of place. Put text in quotes.`);
    return new FilterError(`Something is missing after “${last.word}”.`);
  }
  function condition() {
    if (take("not")) {
      const test = condition();
      return (row) => !test(row);
    }
    if (take("(")) {
      const test = alternatives();
      if (!take(")")) throw new FilterError("A parenthesis is not closed.");
      return test;
    }
    const name = take("word");
    if (!name) throw unexpected();
    const sign = take("sign");
    if (!sign) return wordCondition(name.word, name.isQuoted, list);
    const value = take("word");
    if (!value) throw unexpected();
    // A unit may stand apart from its number.
    const units = columnCalled(name.word, list)?.units ?? {};
    if (Object.hasOwn(units, tokens[0]?.word.toLowerCase()) && tokens[0].kind === "word") {
      value.word += take("word").word;
    }
    return comparison(name.word, sign.word, value.word, list);
  }
  function conjunction() {
    const tests = [condition()];
    while (take("and") || ["word", "not", "("].includes(tokens[0]?.kind)) tests.push(condition());
    return allOf(tests, list);
  }
  function alternatives() {
    const tests = [conjunction()];
    while (take("or")) tests.push(conjunction());
    return (row) => tests.some((test) => test(row));
  }
  if (!tokens.length) return () => true;
  const test = alternatives();
  if (tokens.length) throw unexpected();
  return test;
}
