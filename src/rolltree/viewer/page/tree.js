// A group's prefix tree, from left to right, with the reward at each leaf.

const [COLUMN, BOX, ROW, LEAF, CHARACTERS] = [168, 138, 40, 62, 18];

function label([before, own]) {
  const tidy = (text) => text.replace(/<\|?\w*(end|eot)\w*\|?>/g, "").replace(/\s+/g, " ");
  const after = tidy(own).trim() ? tidy(own) : own;
  const kept = Math.min(tidy(before).length, Math.max(6, CHARACTERS - after.length));
  const lead = kept < tidy(before).length ? `…${tidy(before).slice(1 - kept)}` : tidy(before);
  const room = CHARACTERS - lead.length;
  const rest = after.length > room ? `${after.slice(0, room - 1)}…` : after;
  return [svg("tspan", { class: "before" }, lead), svg("tspan", {}, rest)];
}

function treeCard({ nodes, left_out }, chosen, choose) {
  const rewards = nodes.flatMap((node) => node.ends.map((end) => end.reward)).filter((r) => r != null);
  const [low, high] = [Math.min(...rewards), Math.max(...rewards)];
  const colour = (reward) =>
    reward == null ? "var(--faint)" : high > low ? merit((reward - low) / (high - low)) : "var(--accent)";

  let leaves = 0;
  const placed = nodes.map((node) => ({ ...node, ys: [] }));
  for (const node of placed) {
    node.x = node.parent == null ? 2 : placed[node.parent].x + COLUMN;
    if (node.ends.length) node.ys.push((node.leafY = ROW * (leaves++ + 0.5)));
  }
  for (const node of placed.toReversed()) {
    node.y = (Math.min(...node.ys) + Math.max(...node.ys)) / 2;
    placed[node.parent]?.ys.push(node.y);
  }

  function edge(from, x, y, reward, rows) {
    const [start, middle] = [from.x + BOX, (from.x + BOX + x) / 2];
    return svg("path", {
      class: rows.includes(chosen) ? "edge chosen" : "edge",
      d: `M${start},${from.y}C${middle},${from.y} ${middle},${y} ${x},${y}`,
      style: `stroke:${colour(reward)};stroke-width:${1 + Math.sqrt(rows.length)}`,
    });
  }

  function box(node) {
    const text = node.parent == null ? "shared by all" : label(node.text);
    return svg(
      "g",
      {
        class: node.rows.includes(chosen) ? "node chosen" : "node",
        transform: `translate(${node.x},${node.y - 16})`,
        onclick: () => choose(node.rows[0]),
      },
      svg("title", {}, node.text.join("")),
      svg("rect", { width: BOX, height: 32, rx: 6, style: `stroke:${colour(node.mean)}` }),
      svg("text", { x: 8, y: 14, class: "words" }, text),
      svg("text", { x: 8, y: 26, class: "small" }, `${plural(node.tokens, "token")} · mean ${number(node.mean)}`),
    );
  }

  const leafX = (node, n) => node.x + COLUMN + n * (LEAF + 4);
  const leaf = (node) => (end, n) =>
    svg(
      "g",
      {
        class: end.row === chosen ? "leaf chosen" : "leaf",
        transform: `translate(${leafX(node, n)},${node.leafY - 11})`,
        onclick: () => choose(end.row),
      },
      svg("rect", { width: LEAF, height: 22, rx: 11, style: `fill:${colour(end.reward)}` }),
      svg("text", { x: LEAF / 2, y: 15, "text-anchor": "middle" }, number(end.reward)),
    );

  const width = Math.max(...placed.map((node) => leafX(node, node.ends.length)));
  const drawing = svg(
    "svg",
    { viewBox: `0 0 ${width} ${ROW * leaves}`, style: `width:${width}px;min-width:${0.8 * width}px` },
    placed.slice(1).map((node) => edge(placed[node.parent], node.x, node.y, node.mean, node.rows)),
    placed
      .filter((node) => node.ends.length)
      .map((node) => edge(node, leafX(node, 0), node.leafY, node.ends[0].reward, node.ends.map((e) => e.row))),
    placed.map((node) => [box(node), node.ends.map(leaf(node))]),
  );
  const distinct = nodes.reduce((sum, node) => sum + node.tokens, 0);
  const every = nodes.reduce((sum, node) => sum + node.tokens * node.rows.length, 0);
  const more = left_out ? ` (${left_out} more are not drawn)` : "";
  const note = `${plural(nodes[0].rows.length, "episode")}${more} · ${number(distinct)} tokens drawn for their ${number(every)}`;
  return html(
    "figure",
    { class: "card" },
    html("figcaption", {}, html("h3", {}, "Where the group's episodes part"), html("span", {}, note)),
    html("div", { class: "tree" }, drawing),
  );
}
