// The runs come from the server, or from a sample inside this file.

const embedded = JSON.parse($("data").textContent);
const PAGE = 50;

async function ask(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== "");
  const reply = await fetch(`api/${path}?${new URLSearchParams(given)}`).catch(() => {
    throw new Error("The server does not answer. Is `rolltree view` still running?");
  });
  const body = await reply.json();
  if (!reply.ok) throw new Error(body.detail[0]?.msg ?? body.detail);
  return body;
}

const served = {
  runs: () => ask("runs"),
  page: (source, query) => ask(source, query),
  episode: (source, step, row) => ask(`${source}/episode`, { step, row }),
  tree: (source, step, group) => ask(`${source}/tree`, { step, group }),
};

const byReward = (sign) => (a, b) =>
  (a.reward == null) - (b.reward == null) || sign * (a.reward - b.reward);

const ORDERS = {
  newest: (a, b) => b.step - a.step,
  oldest: (a, b) => a.step - b.step,
  best: byReward(-1),
  worst: byReward(1),
  finish: (a, b) => a.finish_reason.localeCompare(b.finish_reason),
};

const sampled = {
  runs: () => embedded.runs,
  page(source, { order, step, finish, least, most, text, page }) {
    const admits = (e) =>
      (step === "" || e.step === +step) &&
      (finish === "" || e.finish_reason === finish) &&
      (least === "" || (e.reward != null && e.reward >= +least)) &&
      (most === "" || (e.reward != null && e.reward <= +most)) &&
      e.text.toLowerCase().includes(text.toLowerCase());
    const found = embedded.parts[source].entries.filter(admits).sort(ORDERS[order]);
    const end = (page + 1) * PAGE;
    return { episodes: found.slice(end - PAGE, end), more: found.length > end };
  },
  episode: (source, step, row) =>
    embedded.parts[source].entries.find((e) => e.step === step && e.row === row).whole,
  tree: (source, step, group) => embedded.parts[source].trees[`${step}/${group}`],
};

const data = embedded ? sampled : served;
