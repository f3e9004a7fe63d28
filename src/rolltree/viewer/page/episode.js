// One episode, token by token.

const OPEN_TOKENS = 20000;
const PLOTTED_JOINTS = 32;

const chip = (text, kind = "") => html("span", { class: `chip ${kind}` }, text);

function token(span, n) {
  const [logprob, choices] = [span.logprobs?.[n], span.choices?.[n]];
  const chance = logprob == null ? null : Math.exp(logprob);
  const facts = [`id ${span.ids[n]}`, span.origin];
  if (chance != null) facts.push(`probability ${number(chance)}${choices ? ` among ${choices}` : ""}`);
  const style = chance == null ? null : `--tint:${merit(chance)}`;
  return html("span", { title: facts.join(" · "), style }, span.texts[n]);
}

function spanView(span, images) {
  if (span.image) {
    const caption = `an image, as ${plural(span.ids.length, "token")}`;
    return html("img", { src: images[span.image], alt: caption, title: caption });
  }
  return html("span", { class: span.origin }, span.ids.map((_, n) => token(span, n)));
}

const tokensOf = (session) => session.spans.reduce((sum, span) => sum + span.ids.length, 0);

function sessionView(session, title, images, open) {
  const calls = session.calls.map(({ name, arguments: given }) => {
    const values = Object.entries(given).map(([key, value]) => `${key}=${JSON.stringify(value)}`);
    return chip(`${name}(${values.join(", ")})`, "call");
  });
  const kind = session.summary ? " · the policy writes its memory" : "";
  const note = html("span", {}, `${plural(tokensOf(session), "token")}${kind}`);
  const details = html("details", { class: "card session" }, html("summary", {}, html("h3", {}, title), note));
  const draw = () => {
    if (details.children.length > 1) return;
    const memory = html("div", { class: "memory" }, html("b", {}, "Memory carried over"), session.memory);
    fill(details, {}, [
      session.memory != null && memory,
      calls.length > 0 && html("div", { class: "chips" }, calls),
      html("div", { class: "tokens" }, session.spans.map((span) => spanView(span, images))),
    ]);
  };
  details.addEventListener("toggle", draw);
  if ((details.open = open)) draw();
  return details;
}

function actionPlots(chunks) {
  const valid = chunks.find(Boolean) ?? [[]];
  const plots = valid[0].slice(0, PLOTTED_JOINTS).map((_, joint) => {
    const line = (chunk, turn) => ({
      name: "action",
      colour: seriesColour(joint),
      points: chunk.map((action, t) => [+(turn + t / chunk.length).toFixed(2), action[joint]]),
    });
    const lines = chunks.flatMap((chunk, turn) => (chunk ? [line(chunk, turn)] : []));
    return chart(`Decoded action, joint ${joint}`, lines, { unit: "chunk", height: 120 });
  });
  return html("div", { class: "charts" }, plots);
}

function episodeView(episode) {
  const origins = new Set(episode.sessions.flatMap((s) => s.spans.map((span) => span.origin)));
  origins.delete("image");
  const scale = [0.05, 0.5, 1].map((p) => html("span", { style: `--tint:${merit(p)}` }, ` p ${p} `));
  const legend = [...origins].map((origin) =>
    html("span", { class: origin }, origin === "sampled" ? ["sampled ", scale] : html("span", {}, origin)),
  );
  const head = html(
    "section",
    { class: "card" },
    html(
      "div",
      { class: "chips" },
      html("h2", {}, `Episode ${episode.episode_id}`),
      chip(`reward ${number(episode.reward)}`, episode.success ? "won" : "lost"),
      chip(episode.finish_reason),
      Object.entries(episode.reward_parts).map(([name, value]) => chip(`${name} ${number(value)}`)),
      Object.entries(episode.counts).map(([name, count]) => chip(`${name} ${count}`, "plain")),
    ),
    html("div", { class: "tokens legend" }, legend),
    episode.error != null && html("p", { class: "error" }, episode.error),
    !episode.readable && html("p", { class: "error" }, "The run's tokenizer was not found, so these are ids."),
  );
  let before = 0;
  const sessions = episode.sessions.map((session, n, all) => {
    const open = n === 0 || before < OPEN_TOKENS;
    before += tokensOf(session);
    return sessionView(session, `Session ${n + 1} of ${all.length}`, episode.images, open);
  });
  return [head, episode.chunks && actionPlots(episode.chunks), sessions];
}
