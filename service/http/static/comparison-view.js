// A finished comparison: its verdict, figures beside the baseline's, trials and witnesses.

import { errorMap, trialsFigure } from "./comparison-plots.js";
import { button, facts, fill, h, section, table, toggles } from "./dom.js";
import { textLink } from "./export-links.js";
import { count, counted, short, toJson } from "./numbers.js";
import { inWords, outcome, severityTag } from "./outcome.js";
import { plot } from "./plot.js";
import { editComparison, run } from "./requests.js";
import { codeListing } from "./source-view.js";
import { figures, simulatedTag, verdictCard } from "./verdict-view.js";
import { prose, ROLES } from "./vocabulary.js";

const MEASURES = {
  rms_error: "RMS error",
  max_error: "max error",
  bias: "bias",
  sqnr_db: "SQNR, dB",
};
const OUTCOMES = {
  regression: "failed",
  passed: "passed",
  refused: "refused",
  doubtful: "doubtful",
};
const MOST_ROWS = 500;

const figure = (value, digits = 3) => (value == null ? "–" : short(value, digits));
const shapeText = (shape) => `[${shape.join(", ")}]`;
const shapesText = (shapes) =>
  Object.entries(shapes)
    .map(([name, shape]) => `${name} ${shapeText(shape)}`)
    .join(", ");

export const comparisonTitle = (request) =>
  `${request.candidate_name ?? "Candidate"} against ${request.baseline_name ?? "its baseline"}`;

/** A witness's line may be another file's, so it is marked only where the text there is its culprit. */
function blamedIn(text, witnesses) {
  const lines = text.split(/\r?\n/);
  return witnesses.filter(({ line, culprit }) => culprit && lines[line - 1]?.includes(culprit));
}

export function programListings({ request, witnesses = [] }) {
  const { baseline, candidate, reference, files, ...options } = request;
  const listing = (text, blamed = []) => text && codeListing(text, blamedIn(text, blamed));
  const tag = ([name, value]) =>
    h("span.tag", `${name} ${typeof value === "string" ? value : toJson(value)}`);
  return [
    h(
      "div.columns",
      facts([["candidate", listing(candidate, witnesses)]]),
      facts([
        ["baseline", listing(baseline)],
        ["reference", listing(reference)],
      ]),
    ),
    facts([
      ["further files", Object.keys(files ?? {}).join(", ")],
      ["options", Object.keys(options).length > 0 && Object.entries(options).map(tag)],
    ]),
  ];
}

function outputsSection({ outputs }) {
  const rows = (output) =>
    ROLES.map((role, index) => [
      index === 0 && [
        h("code", output.name),
        h("span.hint", ` ${output.dtype} ${shapeText(output.shape)}`),
      ],
      role,
      ...Object.keys(MEASURES).map((name) => figure(output[role]?.[name])),
      index === 0 && `${figure(output.worst_ratio)}×`,
      index === 0 && outcome(output),
    ]);
  const headings = ["Output", "", ...Object.values(MEASURES), "worst finite", "over all trials"];
  const hint =
    "Errors are on the example, against fp64. The worst finite RMS error of any trial is in yardsticks.";
  return (
    outputs.length > 0 &&
    section("Beside the baseline", hint, table("figures", headings, outputs.flatMap(rows)))
  );
}

function trialsTable(trials) {
  const row = (trial) => [
    [prose(trial.recipe), trial.reason && h("span.description", prose(trial.reason))],
    trial.output,
    figure(trial.error),
    figure(trial.yardstick),
    trial.outcome === "regression" ? severityTag(trial.severity) : OUTCOMES[trial.outcome],
  ];
  const headings = ["Trial", "output", "RMS error", "yardstick", "outcome"];
  return [
    table("figures", headings, trials.slice(0, MOST_ROWS).map(row)),
    trials.length > MOST_ROWS && h("p.hint", `The first ${MOST_ROWS}. The CSV has them all.`),
  ];
}

function trialsSection({ trial_results: trials }, signal) {
  let isRatio = false;
  const { element, redraw } = plot({
    label: "Error of each trial beside its yardstick",
    figure: (colours) => trialsFigure(trials, isRatio, colours),
    signal,
  });
  const views = toggles(["Absolute", "In yardsticks"], (index) => {
    isRatio = index === 1;
    redraw();
  });
  const groups = Object.groupBy(trials, (trial) => trial.outcome);
  const list = ([name, word]) => {
    const body = h("div");
    const ontoggle = () => fill(body, trialsTable(groups[name]));
    const unjudged = (name === "refused" || name === "doubtful") && ", and so not judged";
    const title = h("summary", `${counted(groups[name].length, "trial")} ${word}`, unjudged);
    return h("details", { ontoggle }, title, body);
  };
  const hint =
    "A yardstick is the error that rounding explains: the baseline's own, or that of the inputs " +
    "and the output. A trial can also fail by one row or element, at a small error over the whole.";
  return (
    trials.length > 0 &&
    section(
      "Trials",
      hint,
      h("div.segmented", views),
      element,
      Object.entries(OUTCOMES)
        .filter(([name]) => groups[name])
        .map(list),
    )
  );
}

function witnessDetails({ id }, witness, index, signal) {
  const { cause, culprit, reason, line, request, error_map: map } = witness;
  const value = (number) => number !== null && h("code", short(number, 9));
  const test = { id, suffix: `/script?witness=${index}` };
  const where = () =>
    plot({
      label: `Map of the error in ${witness.output}`,
      figure: (colours) => errorMap(map, colours),
      signal,
    }).element;
  return h(
    "details.witness",
    { open: index === 0 },
    h(
      "summary",
      h("span.number", String(index + 1)),
      h("strong", inWords(cause)),
      severityTag(witness.severity),
      h("span.place", prose(witness.recipe)),
    ),
    h(
      "div.evidence",
      h(
        "div.page.tight",
        reason && h("p", "Because ", prose(reason), "."),
        facts([
          ["culprit", culprit && [h("code", culprit), line && h("span.hint", `line ${line}`)]],
          ["sizes", shapesText(witness.shapes)],
          ["where", witness.output && h("code", witness.output + shapeText(witness.index))],
          ["candidate", value(witness.candidate)],
          ["baseline", value(witness.baseline)],
          ["exact, in fp64", value(witness.reference)],
        ]),
        h(
          "div.actions.small",
          witness.test && textLink("As a test", test, `test_${cause}_${index}.py`),
          request && button("Evaluate its formula", () => run(request)),
        ),
      ),
      map && where(),
    ),
  );
}

function sizesSection({ sizes }) {
  const row = ({ shapes, trials, refused }) => [shapesText(shapes), count(trials), count(refused)];
  return h(
    "details.card",
    h("summary", `Sizes (${sizes.length})`),
    table("figures", ["Shapes", "judged", "refused"], sizes.map(row)),
  );
}

export function comparisonView(report, signal) {
  const having = (name) => count(report.trial_results.filter((one) => one.outcome === name).length);
  const totals = figures([
    [report.stopped_early ? "trials, until it stopped" : "trials", count(report.trials)],
    ["passed", having("passed")],
    ["failed", having("regression")],
    ["refused", count(report.refused)],
    ["doubtful", count(report.doubtful)],
  ]);
  const witnesses = report.witnesses.map((one, at) => witnessDetails(report, one, at, signal));
  const edit = button("Edit and rerun", () => editComparison(report));
  return [
    verdictCard(report, [outcome({ ...report, warnings: [] }), simulatedTag(report)]),
    totals,
    witnesses.length > 0 &&
      section("Witnesses", "The mildest trial that shows each cause. Maps are from before its sizes were cut down.", witnesses),
    trialsSection(report, signal),
    outputsSection(report),
    section("What was compared", null, programListings(report), h("div.actions.small", edit)),
    sizesSection(report),
  ];
}
