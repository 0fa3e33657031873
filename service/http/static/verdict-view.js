// The head of a result or a scan: its verdict, summary and warnings, and its main figures.

import { h } from "./dom.js";
import { warningTag } from "./outcome.js";
import { prose } from "./vocabulary.js";

// These have places of their own.
const SHOWN_APART = ["headline", "warning", "family"];

/** The severity that starts a headline has its own tag beside the verdict. */
const withoutSeverity = (headline, severity) =>
  headline.replace(new RegExp(`^${severity}: (.)`), (whole, first) => first.toUpperCase());

export const simulatedTag = ({ simulated, arch }) =>
  simulated && h("span.tag", arch ? `simulated as ${arch}` : "simulated from PTX");

/** A scan, a comparison and a result of an earlier release have no statements, only a summary. */
export function verdictCard(item, title, ...notes) {
  const { verdict, severity, headline, summary, warnings = [], statements = [] } = item;
  const listed = statements.filter(({ kind }) => !SHOWN_APART.includes(kind));
  return h(
    "section.card.verdict",
    { class: verdict, "aria-label": "Verdict" },
    h("div.headline", title),
    headline && h("p.lead", prose(withoutSeverity(headline, severity))),
    warnings.map(({ code, message }) => h("p.caution", warningTag(code), " ", prose(message))),
    statements.length
      ? h(
          "ul.sentences",
          listed.map(({ text }) => h("li", prose(text))),
        )
      : h("p.summary", prose(summary)),
    notes,
  );
}

/** From [label, text] pairs; pairs without text are left out. */
export function figures(pairs, ...more) {
  const given = pairs.filter(([, text]) => text);
  return h(
    "section.card.in-figures",
    { "aria-label": "In figures" },
    h(
      "dl.headline-figures",
      given.map(([label, text]) => h("div", h("dt", label), h("dd", text))),
    ),
    more,
  );
}
