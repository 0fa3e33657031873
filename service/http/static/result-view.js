// One result: its verdict and summary, what was judged, its repairs, and then the evidence.

import { button, facts, h, section } from "./dom.js";
import { textLink } from "./export-links.js";
import { familiesSection } from "./families-view.js";
import { hasFiniteResults, measuresSections, pointSections } from "./measures-view.js";
import { count, errorSize, short } from "./numbers.js";
import { badge, MEANINGS, outcome, severityTag } from "./outcome.js";
import { profileSection, rangeSections } from "./profile-view.js";
import {
  editableRequest,
  editRequest,
  referenceOf,
  requestOf,
  rerun,
  withCandidate,
  withEntryName,
} from "./requests.js";
import { requestFacts, source } from "./source-view.js";
import { figures, simulatedTag, verdictCard } from "./verdict-view.js";
import {
  asImplementation,
  entryCode,
  entryLink,
  formatText,
  prose,
  rangesText,
  toleranceText,
} from "./vocabulary.js";
import { witnessSection } from "./witness-view.js";

function headCard(result) {
  const { approximation, name, severity } = result;
  const title = [
    outcome({ ...result, warnings: [] }),
    h("strong", formatText(result)),
    approximation
      ? h("a", { href: entryLink(approximation) }, entryCode(approximation))
      : name && h("code", name),
    simulatedTag(result),
  ];
  return verdictCard(
    result,
    title,
    severity && h("p.hint", severityTag(severity), " ", MEANINGS[severity]),
  );
}

function figuresCard(result) {
  const { candidate, baseline } = result;
  const everyday = hasFiniteResults(candidate) ? candidate.everyday_max_ulp : null;
  const isWhole = result.exhaustive && !result.stopped_early;
  const coverage = result.stopped_early ? "until it stopped" : isWhole ? "all judged" : "sampled";
  const unlessNone = (number) => number > 0 && count(number);
  const worstError = (isWhole ? "" : "≥ ") + errorSize(candidate.max_ulp);
  const presets = Object.entries(result.verdicts).map(([preset, each]) =>
    h("span.chip", preset, badge(each)),
  );
  return figures(
    [
      [`${result.length ? "outputs" : "inputs"}, ${coverage}`, count(result.inputs)],
      ["regressions", count(result.regressions)],
      ["improvements", baseline && count(result.improvements)],
      ["differ in bits", baseline && count(result.differences)],
      ["worst ULP on everyday rows", everyday != null && errorSize(everyday)],
      ["worst finite ULP", hasFiniteResults(candidate) && worstError],
      ["NaN", unlessNone(candidate.nan)],
      ["overflow", unlessNone(candidate.overflow)],
      ...["undefined", "undecided", "unrepresentable"].map((name) => [
        name,
        unlessNone(result[name]),
      ]),
    ],
    h("div.chips", presets),
  );
}

const isFormula = (result) => Boolean(asImplementation(result.request.candidate).formula);
const canBeRepaired = (result) => result.verdict === "unsafe" && isFormula(result);

function requestCard(report, index) {
  const result = report.results[index];
  const { request } = result;
  const preset = typeof request.tolerance === "object" ? "" : `${request.tolerance ?? "strict"}: `;
  const reference = referenceOf(request);
  const isBaseline = reference === asImplementation(request.baseline).formula;
  const judged = requestFacts(request, {
    candidate: source(request.candidate, result.witnesses),
    reference: reference && (isBaseline ? "the baseline, evaluated exactly" : source(reference)),
    inputs: report.request.points
      ? Object.values(report.request.origins ?? {}).join(", ") || "the given points"
      : rangesText(request.ranges) || "any finite value",
    tolerance: preset + toleranceText(result.tolerance),
  });
  const kernel = { id: report.id, suffix: `/kernel?result=${index}`, result: index };
  const findRepairs = () =>
    rerun(withEntryName({ ...requestOf(report, result), repair: true }, result), report);
  return section(
    "What was judged",
    null,
    facts(judged),
    h(
      "div.actions.small",
      button("Edit and rerun", async () =>
        editRequest(await editableRequest(report, result), report),
      ),
      isFormula(result) && textLink("CUDA kernel", kernel, "candidate.cu"),
      canBeRepaired(result) &&
        !report.request.repair &&
        button("Find repairs", findRepairs, { class: "primary" }),
    ),
  );
}

function repairsSection(report, result) {
  if (!result.repairs.length) {
    const wasSearched = report.request.repair && canBeRepaired(result);
    return (
      wasSearched && section("Repairs", null, h("p", "None of the changes that were tried passes."))
    );
  }
  const item = (repair) => {
    const request = () => withCandidate(requestOf(report, result), repair.candidate);
    return h(
      "li",
      h(
        "div",
        h(
          "p",
          outcome(repair),
          " ",
          prose(repair.description),
          h("span.hint", ` Cost: ${short(repair.cost)}× the candidate's.`),
        ),
        source(repair.candidate),
      ),
      h(
        "div.actions.small",
        button("Run it", () => rerun(request(), report), { class: "primary" }),
        button("Edit", () => editRequest(request(), report)),
      ),
    );
  };
  const hint = [
    "Each was judged on the same inputs. The best verdict comes first, then the cheapest.",
    result.repairs.some(({ verdict }) => verdict === "unsafe") &&
      " One that is still unsafe only clears the gate that was asked for.",
  ];
  return section("Repairs", hint, h("ol.items", result.repairs.map(item)));
}

export function resultView(report, index, signal) {
  const result = report.results[index];
  return [
    h(
      "div.columns",
      { class: isFormula(result) ? "wide-first" : null },
      headCard(result),
      h("div.page.filled", requestCard(report, index), figuresCard(result)),
    ),
    repairsSection(report, result),
    profileSection(result, Boolean(report.request.points), signal),
    familiesSection(result, signal),
    rangeSections(result, Boolean(report.request.points)),
    witnessSection(report, index),
    measuresSections(result, signal),
    pointSections(result),
  ];
}
