// A report at its own link: progress while it runs, then its results or its scan.

import { answered, getReport, isUnfinished, NO_ANSWER, pause } from "./api.js";
import { cancelJobs } from "./cancelling.js";
import { comparisonTitle, comparisonView, programListings } from "./comparison-view.js";
import { curlCommand } from "./curl.js";
import { showText } from "./dialogs.js";
import { button, facts, fill, h } from "./dom.js";
import { downloadLink, pressExport, textLink } from "./export-links.js";
import { percent, toJson } from "./numbers.js";
import { editComparison, editRequest, replayable, rerun } from "./requests.js";
import { resultsView } from "./results-picker.js";
import { scanView } from "./scan-view.js";
import { SELECTING_FIELDS } from "./schema.js";
import { LANGUAGES, prose, replaceLink, reportLink, splitSide } from "./vocabulary.js";

const isScan = (report) => report.kind === "scan";
const isComparison = (report) => report.kind === "comparison";

function titleOf(report) {
  const { model, approximation, candidate } = report.request;
  if (isScan(report)) return model;
  if (isComparison(report)) return comparisonTitle(report.request);
  if (approximation) return [approximation].flat().join(", ");
  if (!candidate) return "FPCore";
  const { language, text, options } = splitSide(candidate);
  if (language === "formula") return text.trim().replaceAll(/\s*\n\s*/g, "; ");
  return options.launch?.kernel ?? `${LANGUAGES[language].label} source`;
}

function asCurl(report) {
  const route = isComparison(report) ? "compare" : "evaluate";
  showText("As curl", curlCommand(route, ...replayable(report)));
}

function heading(report) {
  const { id, request } = report;
  const file = `ulpgate-${id.slice(0, 8)}`;
  const exports = [
    downloadLink("JSON", { id, suffix: "" }, `${file}.json`),
    !isScan(report) && downloadLink("CSV", { id, suffix: "?format=csv" }, `${file}.csv`),
    textLink("Markdown", { id, suffix: "?format=markdown" }, `${file}.md`),
  ];
  const isChanged =
    request.approximation && Object.keys(request).some((name) => !SELECTING_FIELDS.includes(name));
  return h(
    "header.title",
    h("h1", h("code", titleOf(report)), isChanged && h("span.hint", " with changes")),
    h(
      "div.actions.small",
      !isScan(report) && button("Copy as curl", () => asCurl(report)),
      report.status === "done" && exports,
    ),
  );
}

const requestListing = (report) =>
  isComparison(report)
    ? programListings(report)
    : h("pre.listing", toJson(report.request, 2).slice(0, 4000));

/** Shows progress until the job is over or `signal` aborts, and returns the report's last state. */
async function watch(view, report, signal) {
  const bar = h("progress", { max: 1, "aria-label": "Progress" });
  const state = h("strong", { role: "status" });
  const card = h(
    "section.card.page",
    h(
      "div.actions",
      state,
      button("Cancel", () => cancelJobs([report.id])),
    ),
    bar,
    h("p.hint", "You can leave. The job goes on, and this link will show its report."),
    requestListing(report),
  );
  fill(view, heading(report), card);
  let isAnswering = true;
  for (let delay = 100; isUnfinished(report) && !signal.aborted; delay *= 1.3) {
    const text = report.status === "queued" ? "Queued" : `Running: ${percent(report.progress)}`;
    state.textContent = isAnswering ? text : NO_ANSWER;
    if (isAnswering) bar.value = report.progress;
    else bar.removeAttribute("value");
    await pause(Math.min(delay, 1000));
    isAnswering = await answered(async () => (report = await getReport(report.id)));
  }
  return report;
}

function withoutVerdict(report) {
  const ending = report.status === "failed" ? "failed" : "was cancelled";
  const again = {
    scan: h("a.button", { href: "#/scan" }, "Scan again"),
    comparison: button("Edit and rerun", () => editComparison(report), { class: "primary" }),
  }[report.kind] ?? [
    button("Run again", () => rerun(report.request, report), { class: "primary" }),
    button("Edit", () => editRequest(report.request, report)),
  ];
  return h(
    "section.card.page",
    h("h2", `The job ${ending}, so there is no verdict`),
    report.error && h("p.problem", { role: "alert" }, prose(report.error)),
    requestListing(report),
    h("div.actions", again),
  );
}

function footer({ skipped = [], environment }) {
  const skips = skipped.map(({ approximation, dtype, reason }) =>
    h("li", h("code", approximation), ` in ${dtype}: ${reason}`),
  );
  return [
    skips.length > 0 &&
      h("details.card", h("summary", `Skipped (${skips.length})`), h("ul", skips)),
    h("details.card", h("summary", "Environment"), facts(Object.entries(environment))),
  ];
}

export async function reportPage({ view, id, query, signal }) {
  let report = await getReport(id);
  if (signal.aborted) return;
  document.title = `${titleOf(report).slice(0, 80)} · ulpgate`;
  if (isUnfinished(report)) report = await watch(view, report, signal);
  if (signal.aborted) return;
  if (report.status !== "done") return fill(view, heading(report), withoutVerdict(report));
  const body =
    { scan: scanView, comparison: comparisonView }[report.kind]?.(report, signal) ??
    resultsView(report, query.get("result"), signal);
  fill(view, heading(report), body, footer(report));
  if (query.has("export")) {
    replaceLink(reportLink(id, query.get("result")));
    pressExport(view, query.get("export"));
  }
}
