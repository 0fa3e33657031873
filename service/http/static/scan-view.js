// A finished scan: its findings, the nodes to keep in fp32, rewrite sites and headroom.

import { button, h, section, table } from "./dom.js";
import { downloadLink } from "./export-links.js";
import { count, counted, short, toNumber } from "./numbers.js";
import { badge, outcome, severityTag } from "./outcome.js";
import { editRequest, run } from "./requests.js";
import { figures, verdictCard } from "./verdict-view.js";
import { entryCode, entryLink, prose } from "./vocabulary.js";

const NODES_SHOWN = 8;

/** A listing, and a scan of an earlier release, do not say what their severities mean. */
const modelSeverity = ({ severity, severity_meanings: meanings }) =>
  severityTag(severity, meanings?.[severity] ?? null);

export const scanOutcome = (scan) =>
  h("span.outcome", scan.verdict && badge(scan.verdict), modelSeverity(scan));

function nodeList(nodes) {
  const list = (names) =>
    h(
      "div.nodes",
      names.map((name) => h("code", name)),
    );
  if (nodes.length <= NODES_SHOWN) return list(nodes);
  const rest = nodes.slice(NODES_SHOWN);
  return [
    list(nodes.slice(0, NODES_SHOWN)),
    h("details", h("summary.hint", `${count(rest.length)} more`), list(rest)),
  ];
}

const errorText = (error) => (error === null ? "–" : short(error, 3));

function findingsSection(scan) {
  const { findings, complete } = scan;
  const item = (finding) => {
    const { severity, cause, output_error: error, request } = finding;
    // Otherwise a finding is graded by element, row or column, and its summary has that figure.
    const isByNorm = scan.element_error == null && scan.ruined_error == null;
    const tag = modelSeverity({ ...scan, severity });
    const alone =
      isByNorm &&
      error !== null &&
      h("span.hint", `output error from this alone: ${errorText(error)}`);
    return h(
      "li",
      h(
        "div.page.tight",
        h("div.chips", tag, h("strong", cause), alone),
        h("p", prose(finding.summary)),
        nodeList(finding.nodes),
      ),
      request &&
        h(
          "div.actions.small",
          button("Evaluate it", () => run(request), { class: "primary" }),
          button("Edit", () => editRequest(request)),
        ),
    );
  };
  const hint =
    "First causes, worst first. An error that only follows from an earlier one is left out.";
  const none = h("p", complete ? "None on this batch." : "None in the nodes that could be judged.");
  return section("Findings", hint, findings.length ? h("ol.items", findings.map(item)) : none);
}

function fixSection(scan) {
  const { id, request, keep_fp32: kept, write_error: failure } = scan;
  const name = `${request.model.replace(/\.onnx$/i, "")}.${request.dtype}.onnx`;
  const hint = kept.length
    ? `With ${counted(kept.length, "node")} kept in fp32, the output error is ${errorText(scan.output_error_kept)}.`
    : "No node is kept in fp32.";
  const label = `Download the ${kept.length ? "fixed" : request.dtype} model`;
  const download = failure
    ? h("p.problem", "There is no model to download: ", prose(failure))
    : h("div.actions.small", downloadLink(label, { id, suffix: "/model" }, name));
  return section("Keep in fp32", hint, nodeList(kept), download);
}

function sitesSection({ rewrites }) {
  const row = (site) => [
    h("a", { href: entryLink(site.approximation) }, entryCode(site.approximation)),
    [outcome(site), h("span.description", prose(site.summary))],
    nodeList(site.nodes),
    ...[site.max_abs_error, site.baseline_max_abs_error, site.output_error].map(errorText),
  ];
  const headings = ["Entry", "Verdict", "Nodes", "Its error", "Baseline's", "Output error"];
  const hint =
    "Where a catalogue entry's baseline occurs, its rewrite is judged on that site's own activations. " +
    "A site's errors are the worst absolute ones. The output error is the fixed model's, with the rewrite at all its sites.";
  return (
    rewrites.length > 0 &&
    section("Rewrite sites", hint, table("sites", headings, rewrites.map(row)))
  );
}

function headroomSection({ headroom, request }) {
  const row = (each) => {
    const origin = each.node ? `from ${each.node}` : "an input";
    const factor = `${short(each.headroom, 3)}×`;
    return [
      [h("code", each.tensor), each.node !== each.tensor && h("span.description", origin)],
      short(each.max_abs),
      toNumber(each.headroom) < 1 ? h("span.bad", `✕ overflows: ${factor}`) : factor,
    ];
  };
  const hint = `The tensors nearest the limit of ${request.dtype}, and how much each could grow.`;
  const headings = ["Tensor", "Largest", "Headroom"];
  return (
    headroom.length > 0 && section("Headroom", hint, table("figures", headings, headroom.map(row)))
  );
}

function unjudgedSection({ unjudged }) {
  const item = ({ nodes, reason }) =>
    h("li", h("div.page.tight", h("p", prose(reason)), nodeList(nodes)));
  const hint = "These nodes were only checked for range, or not at all.";
  return unjudged.length > 0 && section("Not judged", hint, h("ul.items", unjudged.map(item)));
}

export function scanView(scan) {
  const subject = `${scan.request.dtype}, on ${scan.request.inputs}`;
  const totals = figures([
    [scan.complete ? "output error" : "error of what was run", errorText(scan.output_error)],
    ["error by element", scan.element_error != null && errorText(scan.element_error)],
    ["worst ruined row or column", scan.ruined_error != null && errorText(scan.ruined_error)],
    ["findings", count(scan.findings.length)],
    ["nodes to keep in fp32", count(scan.keep_fp32.length)],
    ["output error with them kept", scan.keep_fp32.length > 0 && errorText(scan.output_error_kept)],
  ]);
  const assumed = h("p.hint", prose(scan.arithmetic));
  return [
    verdictCard(scan, [scanOutcome(scan), h("strong", subject)], assumed),
    totals,
    findingsSection(scan),
    fixSection(scan),
    sitesSection(scan),
    headroomSection(scan),
    unjudgedSection(scan),
  ];
}
