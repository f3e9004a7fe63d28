// What is chosen, and following a live run. The address holds the tab and the episode.

const POLL_MILLISECONDS = 2000;
const filters = $("filters");
const state = { runs: [], hidden: new Set(), page: 0, listed: [], seen: "" };

const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const go = (changes) => (location.hash = new URLSearchParams({ ...place(), ...changes }));
const show = (id, ...children) => $(id).replaceChildren(...fill(html("div"), {}, children).childNodes);

/** Reports a failure, and tells `work` whether a later call has overtaken it. */
function guarded(work) {
  let [calls, failed] = [0, false];
  return async () => {
    const call = ++calls;
    try {
      await work(() => call !== calls);
      if (failed) [$("problem").hidden, failed] = [true, false];
    } catch (error) {
      failed = true;
      $("problem").textContent = error.message;
      $("problem").hidden = false;
    }
  };
}

function drawRuns() {
  const toggle = (index) => () => {
    if (!state.hidden.delete(index)) state.hidden.add(index);
    drawRuns();
  };
  const buttons = state.runs.map((run, index) =>
    html(
      "button",
      { "aria-pressed": String(!state.hidden.has(index)), title: "Show or hide its curves", onclick: toggle(index) },
      html("i", { style: `background:${seriesColour(index)}` }),
      run.name,
    ),
  );
  show("runs", embedded && html("span", {}, "a sample of the episodes"), buttons);
  show("curves", curvesPage(state.runs, state.hidden));

  const options = state.runs.flatMap((run, index) =>
    run.parts.map((part) => html("option", { value: `${index}/${part}` }, `${run.name} · ${part}`)),
  );
  if (options.length !== filters.source.length) {
    const wanted = filters.source.value || place().source;
    filters.source.replaceChildren(...options);
    if (options.some((option) => option.value === wanted)) filters.source.value = wanted;
  }
}

function drawList() {
  const [{ source, step, row }, listed] = [place(), filters.source.value];
  const rows = state.listed.map((entry) =>
    html(
      "button",
      {
        class: "entry",
        "aria-current": String(source === listed && +step === entry.step && +row === entry.row),
        onclick: () => go({ source: listed, step: entry.step, row: entry.row }),
      },
      html("i", { class: entry.success ? "won" : "lost", title: entry.success ? "success" : "no success" }),
      html("b", {}, entry.episode_id),
      html("span", {}, entry.finish_reason),
      html("b", {}, number(entry.reward)),
    ),
  );
  show("list", rows.length ? rows : html("p", {}, "No episodes."));
}

const loadList = guarded(async (overtaken) => {
  const { source, ...query } = Object.fromEntries(new FormData(filters));
  const found = source ? await data.page(source, { ...query, page: state.page }) : { episodes: [] };
  if (overtaken()) return;
  state.listed = found.episodes;
  const turn = (name, by, possible) => {
    const onclick = () => ((state.page += by), loadList());
    return html("button", { disabled: !possible, onclick }, name);
  };
  show("pages", turn("Previous", -1, state.page > 0), `Page ${state.page + 1}`, turn("Next", 1, found.more));
  drawList();
  if (!place().source && found.episodes.length) {
    const { step, row } = found.episodes[0];
    location.replace(`#${new URLSearchParams({ ...place(), source, step, row })}`);
  }
});

const route = guarded(async (overtaken) => {
  const { tab = state.runs.some((run) => run.steps) ? "curves" : "episodes", source, step, row } = place();
  const link = (name, text) => {
    $(name).hidden = name !== tab;
    return html("button", { "aria-current": String(name === tab), onclick: () => go({ tab: name }) }, text);
  };
  show("tabs", link("curves", "Curves"), link("episodes", "Episodes"));
  drawList();
  if (tab !== "episodes" || !source) return;
  const episode = await data.episode(source, +step, +row);
  const tree = await data.tree(source, +step, episode.group_id);
  if (overtaken()) return;
  const group = tree.nodes[0].rows.length > 1 && treeCard(tree, +row, (row) => go({ row }));
  show("detail", group, episodeView(episode));
});

const refresh = guarded(async () => {
  const runs = await data.runs();
  if (JSON.stringify(runs) === state.seen) return;
  [state.runs, state.seen] = [runs, JSON.stringify(runs)];
  drawRuns();
  if (state.page === 0) loadList();
});

let typing;
filters.addEventListener("submit", (event) => event.preventDefault());
filters.addEventListener("input", () => {
  state.page = 0;
  clearTimeout(typing);
  typing = setTimeout(loadList, 200);
});
addEventListener("hashchange", route);

(async () => {
  await refresh();
  route();
  while (!embedded) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    if (!document.hidden) await refresh();
  }
})();
