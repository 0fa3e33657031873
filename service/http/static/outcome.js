// Verdicts, severities and warnings: how they look, rank and filter. Each has a word or a sign, so
// that none is told by its colour alone. An item is a result, whole or as a listing gives it, and
// one from an earlier release has no severity and no warnings.

import { h, labelled, select } from "./dom.js";
import { count, counted } from "./numbers.js";
import { SEVERITIES, VERDICTS, WARNINGS } from "./schema.js";

const SIGNS = { unsafe: "✕", inconclusive: "?", no_worse: "≈", likely_safe: "○", safe: "✓" };
export const MEANINGS = {
  unsafe: "It breaks the tolerance, and no baseline excuses it.",
  inconclusive: "No regression, but some inputs could not be judged.",
  no_worse: "It breaks the tolerance only where the baseline is about as bad.",
  likely_safe: "No violation in a sample of the inputs.",
  safe: "No requested input breaks the tolerance. Each was run, or proved not to.",
  critical: "An infinite or gross error on an everyday input.",
  major: "On an everyday input, it also breaks PyTorch's tolerance, where the format has one.",
  edge: "It would be critical or major, but only on extreme or ill-conditioned inputs.",
  minor: "Its regressions are neither critical, major nor edge.",
};

export const inWords = (name) =>
  name
    .replaceAll("_", " ")
    .replace(/\bnan\b/, "NaN")
    .replace(/\bulp\b/, "ULP");

export const badge = (verdict) =>
  h(
    "span.badge",
    { class: verdict, title: MEANINGS[verdict] },
    h("span", { "aria-hidden": "true" }, SIGNS[verdict]),
    inWords(verdict),
  );

export const severityTag = (severity, meaning = MEANINGS[severity]) =>
  severity && h("span.severity", { class: severity, title: meaning }, severity);

const warningCodes = ({ warnings = [] }) => [...new Set(warnings.map((one) => one.code ?? one))];

export const warningTag = (code) => h("span.warning", `⚠ ${inWords(code)}`);

function warningCount(codes) {
  const title = `${counted(codes.length, "warning")}: ${codes.map(inWords).join(", ")}`;
  return codes.length > 0 && h("span.warning", { title, "aria-label": title }, `⚠ ${codes.length}`);
}

/** A verdict with its severity and warnings. `isBrief` counts the warnings and does not name them. */
export function outcome(item, { isBrief = false } = {}) {
  const codes = warningCodes(item);
  return h(
    "span.outcome",
    badge(item.verdict),
    severityTag(item.severity),
    item.severity_at_worst && h("span.at-worst", "at worst ", severityTag(item.severity_at_worst)),
    isBrief ? warningCount(codes) : codes.map(warningTag),
  );
}

/** Where `name` stands in a list that has the worst first. None stands last. */
const place = (names, name) => (name ? names.indexOf(name) : names.length);

const worstFirst = (a, b) =>
  place(VERDICTS, a.verdict) - place(VERDICTS, b.verdict) ||
  place(SEVERITIES, a.severity) - place(SEVERITIES, b.severity) ||
  // Where none is known, it may be anything.
  SEVERITIES.indexOf(a.severity_at_worst) - SEVERITIES.indexOf(b.severity_at_worst);

export const worst = (items) => items.toSorted(worstFirst)[0];

/** The worst item, with the warnings of them all. */
export const combined = (items) => ({ ...worst(items), warnings: items.flatMap(warningCodes) });

/** How many items have each verdict and severity, and how many have warnings. */
export function outcomeCounts(items) {
  const judged = items.filter((item) => item.verdict).sort(worstFirst);
  const groups = Map.groupBy(judged, (item) => `${item.verdict} ${item.severity ?? ""}`).values();
  const warned = judged.filter((item) => warningCodes(item).length).length;
  return h(
    "span.chips",
    [...groups].map((group) =>
      h(
        "span.chip",
        count(group.length),
        outcome({ verdict: group[0].verdict, severity: group[0].severity }),
      ),
    ),
    warned > 0 && h("span.chip", count(warned), h("span.warning", "⚠ with warnings")),
  );
}

export function outcomeLegend() {
  const item = (tag, meaning) => h("li", h("span", tag), meaning);
  return h(
    "details.legend",
    h("summary", "What the verdicts mean"),
    h(
      "ul",
      VERDICTS.map((verdict) => item(badge(verdict), MEANINGS[verdict])),
      SEVERITIES.map((severity) => item(severityTag(severity), MEANINGS[severity])),
      item(h("span.warning", "⚠ 1"), "The report has a warning, to read whatever the verdict."),
    ),
  );
}

export const choiceFilter = (label, name, choices, query) =>
  labelled(label, select({ name }, [["", "Any"], ...choices], query.get(name)));

/** Controls named as the API names these filters. */
export function outcomeFilters(query) {
  const worded = (names) => names.map((name) => [name, inWords(name)]);
  return [
    choiceFilter("Verdict", "verdict", worded(VERDICTS), query),
    choiceFilter("Severity", "severity", worded(SEVERITIES), query),
    choiceFilter("Warning", "warning", worded(WARNINGS), query),
  ];
}

export const passesFilters = (item, { verdict, severity, warning }) =>
  (!verdict || item.verdict === verdict) &&
  (!severity || item.severity === severity) &&
  (!warning || warningCodes(item).includes(warning));
