// Stored reports, newest first.

import { answered, deleteReport, isUnfinished, listReports, NO_ANSWER, pause } from "./api.js";
import { cancelJobs } from "./cancelling.js";
import { confirmed } from "./dialogs.js";
import {
  button,
  fill,
  filterBar,
  guarded,
  h,
  labelled,
  table,
  textInput,
  valuesOf,
} from "./dom.js";
import { count, counted, percent } from "./numbers.js";
import {
  choiceFilter,
  combined,
  outcome,
  outcomeFilters,
  passesFilters,
  worst,
} from "./outcome.js";
import { scanOutcome } from "./scan-view.js";
import { KINDS, STATUSES } from "./schema.js";
import { ALL_FORMATS, formatSpelled, pageLink, replaceLink, reportLink } from "./vocabulary.js";

const PAGE_SIZE = 25;
const [BUSY_POLL_MS, IDLE_POLL_MS] = [1000, 5000];

/** The results of the entry and the formats that were asked for. */
function resultsInScope({ results }, filters) {
  const words = filters.q.split(/\s+/).map(formatSpelled);
  const narrowed = (some, test) => (some.some(test) ? some.filter(test) : some);
  return [
    ({ approximation }) => approximation === filters.approximation,
    ({ dtype }) => dtype === filters.dtype,
    ({ dtype }) => words.includes(dtype),
  ].reduce(
    narrowed,
    results.map((result, index) => ({ ...result, index })),
  );
}

/** A format has its worst result's verdict. Milder ones that the filters asked for follow it. */
function outcomes(item, results, filters, isAnswering) {
  const byFormat = [...Map.groupBy(results, (result) => result.dtype)];
  const line = (formats, content) => h("div.chip", h("span.format", formats), content);
  if (item.status !== "done") {
    const running = item.status === "running" ? `running ${percent(item.progress)}` : item.status;
    const status = isAnswering || !isUnfinished(item) ? running : "no answer";
    return line(byFormat.map(([dtype]) => dtype).join(", "), h("span.badge", status));
  }
  if (item.kind === "scan") return line(results[0]?.dtype, scanOutcome(item));
  return byFormat.map(([dtype, own]) => {
    const asked = own.filter((result) => passesFilters(result, filters));
    const isHidden = asked.length > 0 && !passesFilters(combined(own), filters);
    return [
      line(dtype, outcome(combined(own))),
      isHidden &&
        line(`↳ ${count(asked.length)} of ${count(own.length)}`, outcome(combined(asked))),
    ];
  });
}

/** Why its verdict must not pass for its entry's. */
function caveat(item) {
  if (!item.results.some((result) => result.approximation) || item.current) return null;
  return item.as_catalogued ? " from an earlier entry or engine" : " with changes";
}

function row(item, filters, isAnswering, reload) {
  const cancel = () => cancelJobs([item.id]).then(reload);
  const remove = async () => {
    const message = `The link to “${item.title}” will stop working.`;
    if (await confirmed("Delete this report?", message, "Delete"))
      await deleteReport(item.id).then(reload);
  };
  const results = resultsInScope(item, filters);
  const isPart = results.length < item.results.length;
  const details = [
    item.details,
    item.results.length > 1 &&
      (isPart ? `${count(results.length)} of ` : "") + counted(item.results.length, "result"),
  ];
  const when = new Date(item.created_at).toLocaleString(undefined, {
    dateStyle: "medium",
    timeStyle: "short",
  });
  const asked = results.filter((result) => passesFilters(result, filters));
  const href = reportLink(item.id, asked.length < item.results.length ? worst(asked)?.index : null);
  return [
    [
      h("a", { href }, h("code", item.title), h("span.hint", caveat(item))),
      h("span.description", details.filter(Boolean).join("; ")),
      h("span.failure", item.error),
    ],
    outcomes(item, results, filters, isAnswering),
    h("time.hint", { datetime: item.created_at }, when),
    isUnfinished(item)
      ? button("Cancel", cancel, { class: "quiet" })
      : button("Delete", remove, { class: "quiet" }),
  ];
}

function pager(filters, offset, { items, total }) {
  const link = (label, to) =>
    h("a.button", { href: pageLink("history", { ...filters, offset: Math.max(to, 0) }) }, label);
  return h(
    "div.actions",
    h("span.hint", `${count(offset + 1)}–${count(offset + items.length)} of ${count(total)}`),
    offset > 0 && link("Newer", offset - PAGE_SIZE),
    offset + PAGE_SIZE < total && link("Older", offset + PAGE_SIZE),
  );
}

function noReports(filters) {
  if (Object.values(filters).some(Boolean)) return h("p.card", "No report matches.");
  const link = h("a", { href: "#/evaluate" }, "Evaluate a rewrite");
  return h("p.card", "No reports yet. ", link, " to make one.");
}

export async function historyPage({ view, query, signal }) {
  const list = h("div.page");
  const search = { type: "search", name: "q", placeholder: "id or formula", value: query.get("q") };
  const bar = filterBar(
    guarded(() => turnTo(0)),
    labelled("Search", textInput(search)),
    query.has("approximation") &&
      choiceFilter("Entry", "approximation", [query.get("approximation")], query),
    choiceFilter("Kind", "kind", KINDS, query),
    choiceFilter("Format", "dtype", ALL_FORMATS, query),
    outcomeFilters(query),
    choiceFilter("Status", "status", STATUSES, query),
  );
  let offset = Number(query.get("offset"));
  let shown, drawn, latest;

  function draw(isAnswering) {
    const now = JSON.stringify([shown, isAnswering]);
    if (now === drawn) return;
    drawn = now;
    const { page, filters } = shown;
    const rows = page.items.map((item) => row(item, filters, isAnswering, reload));
    const reports = [
      h("div.card.flush", table("history", ["Report", "Outcome", "Submitted", ""], rows)),
      pager(filters, offset, page),
    ];
    const notice = !isAnswering && h("p.problem", { role: "status" }, NO_ANSWER);
    fill(list, notice, rows.length ? reports : noReports(filters));
  }

  async function reload() {
    const filters = valuesOf(bar);
    const given = Object.entries(filters).filter(([, text]) => text);
    const paging = { offset, limit: PAGE_SIZE, any_result: true };
    const asked = listReports({ ...Object.fromEntries(given), ...paging });
    latest = asked;
    const page = await asked;
    if (asked !== latest || signal.aborted) return;
    if (offset > 0 && !page.items.length)
      return turnTo(Math.max(Math.ceil(page.total / PAGE_SIZE) - 1, 0) * PAGE_SIZE);
    shown = { page, filters };
    draw(true);
  }

  function turnTo(first) {
    offset = first;
    replaceLink(pageLink("history", { ...valuesOf(bar), offset: offset || null }));
    return reload();
  }

  async function keepFresh() {
    while (!signal.aborted) {
      await pause(shown.page.items.some(isUnfinished) ? BUSY_POLL_MS : IDLE_POLL_MS);
      if (!signal.aborted && !(await answered(reload))) draw(false);
    }
  }

  await reload();
  fill(view, h("h1", "History"), bar, list);
  guarded(keepFresh)();
}
