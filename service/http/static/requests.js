// Requests made from reports: to run again, to edit, to replay.

import { listEntries, submit } from "./api.js";
import { asUpload, comparisonFiles, toComparisonDraft, uploadedFiles } from "./comparison-draft.js";
import { replaceDraft, useForm } from "./draft-store.js";
import { fromTensors, toDraft, uploadedVariables, varies, withoutDefaults } from "./draft.js";
import { toJson } from "./numbers.js";
import { asImplementation, nameOf, reportLink } from "./vocabulary.js";

const sent = new Map(); // the uploads of this tab's jobs, by id; a report holds only their names

/** `report` is the one whose tensor files the request needs, if any. */
export function editRequest(request, report) {
  const draft = toDraft(request);
  useForm("evaluate");
  replaceDraft(draft, fromTensors(draft, sent.get(report?.id) ?? []));
  location.hash = "#/evaluate";
}

export function editComparison({ id, request }) {
  const uploads = sent.get(id) ?? [];
  useForm("compare");
  replaceDraft(toComparisonDraft(request), comparisonFiles(request, uploads));
  location.hash = "#/compare";
}

export function openReport({ id }) {
  // The store answers a repeated request with the same report, which may be the one on show.
  if (location.hash === reportLink(id)) dispatchEvent(new Event("hashchange"));
  else location.hash = reportLink(id);
}

const running =
  (route) =>
  async (request, uploads = []) => {
    const report = await submit(route, request, uploads);
    sent.set(report.id, uploads);
    openReport(report);
  };

export const run = running("evaluate");
export const runComparison = running("compare");

/** A report's request as it can be sent again, and uploads that stand for the files it names. */
export function replayable({ kind, request }) {
  const isComparison = kind === "comparison";
  const field = isComparison ? "files" : "points";
  const names = (isComparison ? uploadedFiles : uploadedVariables)(request);
  const held = Object.entries(request[field] ?? {}).filter(([name]) => !names.includes(name));
  const standIn = (name) =>
    isComparison ? asUpload({ name }) : { part: name, file: { name: `FILE_OF_${name}` } };
  return [
    { ...request, [field]: held.length ? Object.fromEntries(held) : undefined },
    names.map(standIn),
  ];
}

/** Runs a request on a report's tensor files, or opens it in the form if they must be chosen again. */
export async function rerun(request, report) {
  const [plain, needed] = replayable({ request });
  const uploads = sent.get(report.id) ?? [];
  if (uploads.length < needed.length) return editRequest(request);
  try {
    await run(withoutDefaults(plain, request.approximation ? await listEntries() : []), uploads);
  } catch (error) {
    if (error.isStale) editRequest(request, report);
    throw error;
  }
}

/** The request for one result alone, on the same inputs. */
export const requestOf = ({ request: { points } }, result) => ({
  ...result.request,
  ...(points && { points }),
});

/** Keeps the entry's name on a request that still judges the entry's own formulas. */
export const withEntryName = (request, { approximation }) =>
  approximation ? { approximation, ...request } : request;

/** The request for a result's rewrite in all its formats and lengths, with its formulas spelled out. */
export async function editableRequest(report, result) {
  const { fpcore, length, ...asked } = report.request;
  const entries = result.approximation ? await listEntries() : [];
  const entry = entries.find(({ id }) => id === result.approximation);
  const siblings = report.results.filter((other) => nameOf(other) === nameOf(result));
  const agrees = (other, name) => toJson(other.request[name]) === toJson(result.request[name]);
  // An entry supplies what differs by format or length. A program is translated for each format.
  const spelled = Object.keys(result.request).filter(
    (name) => !["dtype", "length"].includes(name) && !(entry && varies(entry, name)),
  );
  const kept = siblings.filter((other) => !fpcore || spelled.every((name) => agrees(other, name)));
  const shared = spelled.filter((name) => kept.every((other) => agrees(other, name)));
  return {
    ...asked,
    ...Object.fromEntries(shared.map((name) => [name, result.request[name]])),
    approximation: result.approximation,
    dtype: [...new Set(kept.map((other) => other.dtype))],
    length: result.length && length,
  };
}

export function onRanges(result, ranges) {
  const { origins, ...request } = result.request;
  return withEntryName({ ...request, ranges: { ...request.ranges, ...ranges } }, result);
}

export function referenceOf({ reference, baseline, candidate }) {
  return reference ?? asImplementation(baseline).formula ?? asImplementation(candidate).formula;
}

/** The reference is spelled out, or a repair without a baseline would be judged against itself. */
export const withCandidate = (request, candidate) => ({
  ...request,
  reference: referenceOf(request),
  candidate,
});
