// How the pages word the parts of a request, and the links between pages.

import { h } from "./dom.js";
import { interval, short, toNumber } from "./numbers.js";
import { FORMATS, SPELLINGS } from "./schema.js";

const narrowLast = (name) => Math.min(FORMATS[name].bits, 16);
const formatNames = Object.keys(FORMATS);
export const FLOAT_FORMATS = formatNames
  .filter((name) => FORMATS[name].precision)
  .sort((a, b) => narrowLast(b) - narrowLast(a));
export const INTEGER_FORMATS = formatNames.filter((name) => !FORMATS[name].precision);
export const ALL_FORMATS = [...FLOAT_FORMATS, ...INTEGER_FORMATS];

/** The format that a word spells, as `float16` and `torch.half` do, if any. */
export function formatSpelled(word) {
  const name = word.toLowerCase().split(".").at(-1).replaceAll(/[-_]/g, "");
  return Object.hasOwn(SPELLINGS, name) ? SPELLINGS[name] : null;
}

export const ROLES = ["candidate", "baseline"];
/** They come with a file that the command line sent. The form has no box for them, and keeps them. */
export const FILE_FIELDS = ["headers", "include", "path"];
/** What a side can be written in, and the fields that go with each. */
export const LANGUAGES = {
  formula: { label: "a formula", extras: [] },
  cuda: { label: "CUDA", extras: ["launch", "flags", "multiple_of", ...FILE_FIELDS] },
  ptx: { label: "PTX", extras: ["launch", "multiple_of"] },
  c: { label: "C", extras: ["flags", "multiple_of"] },
};

/** A request's candidate or baseline, always as an object. */
export const asImplementation = (side) =>
  typeof side === "string" ? { formula: side } : (side ?? {});

export function splitSide(side) {
  const given = asImplementation(side);
  const language = Object.keys(LANGUAGES).find((name) => name in given) ?? "formula";
  const { [language]: text = "", ...options } = given;
  return { language, text, options };
}

/** The sides that a result, or a bin of its profile, has. */
export const rolesOf = (item) => ROLES.filter((role) => item[role]);

export const nameOf = (result) => result.approximation ?? result.name ?? "";

/** An id that breaks between its words on a phone. */
export const entryCode = (id) =>
  h(
    "code",
    id.split(/(?<=[._])/).map((part) => [part, h("wbr")]),
  );

/** The service puts code between backticks. */
export const prose = (text) =>
  text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

export function toleranceText({ ulp = 0, rtol = 0, atol = 0 }) {
  const terms = [
    [ulp, `${short(ulp)} ULP`],
    [rtol, `rtol ${short(rtol)}`],
    [atol, `atol ${short(atol)}`],
  ];
  const texts = terms.filter(([value]) => toNumber(value)).map(([, text]) => text);
  return texts.join(", ") || "exact";
}

export const rangesText = (ranges) =>
  Object.entries(ranges ?? {})
    .map(([name, ends]) => `${name} in ${interval(...ends, 9)}`)
    .join(", ");

export const lengthText = (length) =>
  length.constructor === Object
    ? Object.entries(length)
        .map(([name, each]) => `${name}=${each}`)
        .join(", ")
    : [length].flat().join(", ");

/** A result's format, with its output format and length where it has them. */
export function formatText({ dtype, output_dtype: output, length }) {
  return (
    dtype +
    (output && output !== dtype ? ` → ${output}` : "") +
    (length ? `, length ${lengthText(length)}` : "")
  );
}

/** A link to a page of the dashboard. Blank parameters are left out. */
export function pageLink(path, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  return `#/${path}${given.length ? `?${new URLSearchParams(given)}` : ""}`;
}

export const reportLink = (id, result, more) =>
  pageLink(`reports/${encodeURIComponent(id)}`, { result, ...more });

export const entryLink = (id) => pageLink(`catalogue/${encodeURIComponent(id)}`);

/** Changes the address of the page on show, with no new step in the browser's history. */
export const replaceLink = (link) => history.replaceState(history.state, "", link);
