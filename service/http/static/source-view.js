// Formulas and source code, with what the witnesses blame marked in them.

import { h } from "./dom.js";
import { count, toJson } from "./numbers.js";
import { LANGUAGES, lengthText, rangesText, splitSide, toleranceText } from "./vocabulary.js";

// PTX may run to tens of thousands of lines, so long source shows only these around a blamed one.
const LINES_AROUND = 200;

/** The first witness's culprit is marked where it occurs exactly once. */
function formulaListing(text, [witness]) {
  const parts = witness?.culprit ? text.split(witness.culprit) : [];
  if (parts.length !== 2) return h("pre.source", text);
  const mark = h("mark", { title: "The first witness's culprit" }, witness.culprit);
  return h("pre.source", parts[0], mark, parts[1]);
}

export function codeListing(text, witnesses) {
  const lines = text.trimEnd().split(/\r?\n/);
  const blamed = witnesses.map(({ line }) => line).filter(Boolean);
  const isShown = (number) => [1, ...blamed].some((line) => Math.abs(line - number) < LINES_AROUND);
  const rows = lines.map((line, index) => {
    const number = index + 1;
    if (!isShown(number))
      return isShown(number - 1) && h("span.hint", `… ${count(lines.length)} lines in all\n`);
    const isBlamed = blamed.includes(number);
    const label = `${isBlamed ? "▶ " : ""}${number}`;
    return h(isBlamed ? "mark" : "span", { "data-line": label }, `${line}\n`);
  });
  const listing = h("pre.source.code", { tabindex: 0 }, rows);
  const first = rows[blamed[0] - 1];
  if (first)
    requestAnimationFrame(() => listing.scrollTo(0, first.offsetTop - listing.clientHeight / 2));
  return listing;
}

function optionTag([option, value]) {
  const text =
    typeof value === "string" ? value : toJson(option === "headers" ? Object.keys(value) : value);
  return h("span.tag", value === true ? option : `${option} ${text}`);
}

/** A formula or source, with its options. */
export function source(side, witnesses = []) {
  const { language, text, options } = splitSide(side);
  const isFormula = language === "formula";
  return [
    (isFormula ? formulaListing : codeListing)(text, witnesses),
    !isFormula && h("span.tag", LANGUAGES[language].label),
    Object.entries(options)
      .filter(([, value]) => value)
      .map(optionTag),
  ];
}

/** What a request gives, as pairs for `facts`. Where `instead` has a term, that stands for it. */
export function requestFacts(request, instead = {}) {
  const { tolerance, length } = request;
  const formula = (name) => request[name] && source(request[name]);
  return Object.entries({
    candidate: formula("candidate"),
    baseline: formula("baseline"),
    reference: formula("reference"),
    scale: formula("scale"),
    inputs: rangesText(request.ranges),
    "only where": formula("precondition"),
    "row length": length && lengthText(length),
    "output format": request.output_dtype,
    tolerance: tolerance?.constructor === Object ? toleranceText(tolerance) : tolerance,
    parity: request.parity && "any bit that differs from the baseline's is a regression",
    ...instead,
  });
}
