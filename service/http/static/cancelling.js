// The service answers identical requests with one job, so cancelling it may stop someone else's.

import { cancelReport, ownJobs } from "./api.js";
import { confirmed } from "./dialogs.js";
import { counted } from "./numbers.js";

/** Cancels the jobs that only this browser asked for, and asks about the rest. */
export async function cancelJobs(ids) {
  const { own = [], shared = [] } = Object.groupBy(ids, (id) =>
    ownJobs().includes(id) ? "own" : "shared",
  );
  for (const id of own) {
    await cancelReport(id, { unless_shared: true }).catch((error) => {
      if (error.status === 409) shared.push(id);
      else if (error.status !== 404) throw error;
    });
  }
  if (!shared.length) return;
  const title = `Cancel ${counted(shared.length, "job")} that someone else may be waiting for?`;
  const message = "It was asked for from outside this browser. Cancelling ends it for everyone.";
  if (await confirmed(title, message, "Cancel for everyone"))
    await Promise.all(shared.map((id) => cancelReport(id)));
}
