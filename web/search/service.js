// Holds what the server last said of Find the fastest setting. The search itself runs there.
import { api } from "../../../scripts/api.js";
import { request, state, update } from "../core/service.js";

const POLL_MS = 500;
let asked = 0;
let poll;

// What has not changed keeps its identity, and so is not drawn anew.
const kept = (old, fresh) => (JSON.stringify(old) === JSON.stringify(fresh) ? old : fresh);

export async function askSearch(action = "", body) {
  const turn = ++asked;
  clearTimeout(poll);
  try {
    const answer = await request(`trials${action && `/${action}`}`, body);
    if (turn !== asked) return;
    const { progress = null, ...search } = answer.search ?? {};
    update({
      search: answer.search && kept(state.search, search),
      searchProgress: kept(state.searchProgress, progress),
    });
  } finally {
    if (turn === asked && state.search?.state === "running") poll = setTimeout(look, POLL_MS);
  }
}

const look = () => askSearch().catch(() => {}); // the tab says when ComfyUI does not answer

export function followSearch() {
  api.addEventListener("attention_router.trials", look);
  api.addEventListener("reconnected", look);
  look();
}
