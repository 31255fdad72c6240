// Holds what the server last said of Find the fastest setting. The search itself runs there.
import { api } from "../../../scripts/api.js";
import { request, state, update } from "../core/service.js";

const POLL_MS = 500;
let asked = 0;
let poll;
let followed = ""; // the id of the search that is shown, or none for the latest

export const isBusy = (search) => ["queued", "running"].includes(search?.state);

// What has not changed keeps its identity, and so is not drawn anew.
const kept = (old, fresh) => (JSON.stringify(old) === JSON.stringify(fresh) ? old : fresh);

// Gives the id of the search that the server has for this one.
export async function showSearch(id = followed) {
  const turn = ++asked;
  followed = id;
  clearTimeout(poll);
  let answer;
  try {
    answer = await request(`trials?id=${id}`);
    if (turn !== asked) return answer.search?.id;
    const { progress = null, ...search } = answer.search ?? {};
    update({
      search: answer.search && kept(state.search, search),
      searches: kept(state.searches, answer.searches),
      searchProgress: kept(state.searchProgress, progress),
    });
  } catch (error) {
    // ComfyUI may have died, and then no time is left to count.
    if (turn === asked && isBusy(state.search)) update({ searchProgress: { text: error.message } });
  }
  if (turn === asked && state.searches.some(isBusy)) poll = setTimeout(showSearch, POLL_MS);
  return answer?.search?.id;
}

export function followSearch() {
  api.addEventListener("attention_router.trials", () => showSearch());
  api.addEventListener("reconnected", () => showSearch());
  showSearch();
}
