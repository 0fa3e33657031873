// A request as a shell command.

import { storedToken } from "./api.js";
import { toJson } from "./numbers.js";

// One argument may hold 128 KiB on Linux, and far less elsewhere. Standard input has no limit.
const LONGEST_ARGUMENT = 4000;

export const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** It takes what `submit` does. The token stays out of it. */
export function curlCommand(route, request, uploads = []) {
  const command = (...options) =>
    [
      `curl -sS ${quoted(new URL(route, document.baseURI).href)}`,
      ...(storedToken() ? ['-H "Authorization: Bearer $ULPGATE_TOKEN"'] : []),
      ...options,
    ].join(" \\\n  ");
  const input = ` <<'JSON'\n${toJson(request, 1)}\nJSON\n`;
  const named = (name) => (name.includes("/") ? `;filename=${JSON.stringify(name)}` : "");
  const file = ({ part, file: { name } }) =>
    `-F ${quoted(`${part}=@${JSON.stringify(name)}${named(name)}`)}`;
  if (uploads.length) return command(...uploads.map(file), "-F 'request=<-'") + input;
  const [type, json] = ["-H 'Content-Type: application/json'", toJson(request)];
  return json.length > LONGEST_ARGUMENT
    ? command(type, "--data-binary @-") + input
    : command(type, `-d ${quoted(json)}`);
}
