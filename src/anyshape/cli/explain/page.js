"use strict";
// Strings become text nodes and nothing else, so no name in a model is ever markup.

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("report").textContent);
const { groups, profile, memory } = report;
const main = groups.filter((group) => group.phase === "main");
const state = { chosen: null, unfolded: new Set(), query: "" };

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") node.onclick = value;
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(2).filter((child) => child));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const rounded = (number) => String(Number(number.toPrecision(3)));
const percent = (share) => `${Math.round(100 * share)}%`;
const duration = (ms) => (ms < 1 ? `${rounded(1000 * ms)} µs` : `${rounded(ms)} ms`);
const msOf = (group) => group.profile?.ms ?? 0;
function bytes(count) {
  const power = Math.min(Math.floor(Math.log10(count || 1) / 3), 4);
  return `${rounded(count / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

const colour = (group) => `kind ${group.kind}`;
const chip = (group) => html("span", { class: `chip ${colour(group)}` }, group.kind);
const bar = (share, group) =>
  html("span", { class: `bar ${colour(group)}` },
    html("i", { style: `width: ${100 * Math.min(share, 1)}%` }));
const link = (id, text) => html("button", { class: "link", onclick: () => reveal(id) }, text);
const table = (headers, rows) =>
  html("table", {},
    html("tr", {}, headers.map((header) => html("th", {}, header))),
    rows.map((cells) => html("tr", {}, cells.map((cell) => html("td", {}, cell)))));
const folded = (title, ...contents) => html("details", {}, html("summary", {}, title), contents);

function drawHeader() {
  document.title = `${report.model} · anyshape explain`;
  byId("model").append(report.model);
  const sizes = Object.entries(report.sizes).map(([name, size]) => `${name} = ${size}`);
  const threads = profile ? [`threads = ${profile.threads}`] : [];
  byId("setting").append([report.target, ...threads, ...sizes].join("  ·  "));
  const nodes = new Set(main.flatMap((group) => group.nodes.map((node) => node.name)));
  const figures = {
    ...(profile && { "One call": duration(profile.call_ms) }),
    "Source nodes": nodes.size,
    "Fused groups": main.length,
    "Distinct kernels": new Set(main.map((group) => group.kernel).filter((k) => k !== null)).size,
    Weights: bytes(memory.weight_bytes),
    Arena: (memory.is_estimate ? "≈ " : "") + bytes(memory.arena_bytes),
  };
  for (const [name, value] of Object.entries(figures)) {
    byId("figures").append(html("div", {}, html("dt", {}, name), html("dd", {}, `${value}`)));
  }
}

function drawProfile() {
  for (const { text, group } of report.findings) {
    byId("findings").append(html("li", {}, `${text} `, group !== null && link(group, "Show")));
  }
  if (!profile) {
    byId("timings").append(html("p", { class: "quiet" }, "The model was not run, so there is no profile."));
    return;
  }
  const { gflops, gigabytes_per_second: bandwidth } = profile.limits;
  const rows = profile.kernels.map((row) => {
    const group = groups[row.group];
    return [
      html("button", { onclick: () => reveal(group.id) }, chip(group), group.title,
        html("small", { class: "quiet" }, `#${group.id}  ·  ${group.results[0]?.type ?? ""}`)),
      `${row.launches}`,
      [`${duration(row.ms)} · ${percent(row.share)}`, bar(row.share, group)],
      [rounded(row.gflops), bar(row.gflops / gflops, group)],
      [rounded(row.gigabytes_per_second), bar(row.gigabytes_per_second / bandwidth, group)],
      row.bound,
    ];
  });
  const headers = ["Kernel", "Launches", "Time", `GFLOP/s, of ${rounded(gflops)}`,
    `GB/s, of ${rounded(bandwidth)}`, "Bound by"];
  const shown = 8;
  byId("timings").append(
    html("div", { class: "card" }, timeline()),
    html("div", { class: "card" }, table(headers, rows.slice(0, shown)),
      rows.length > shown && folded(`${rows.length - shown} more`, table(headers, rows.slice(shown)))));
}

function timeline() {
  const width = 1200;
  let end = 0;
  const spans = main.filter(msOf).map((group) => {
    const length = (width * msOf(group)) / profile.kernel_ms;
    end += length;
    const box = { x: end - length, y: 0, width: Math.max(length - 0.6, 0.7 * length), height: 30 };
    return svg("rect", { ...box, class: colour(group), onclick: () => reveal(group.id) },
      svg("title", {}, `#${group.id} ${group.title}: ${duration(msOf(group))}`));
  });
  return svg("svg", { class: "chart", viewBox: `0 0 ${width} 50` }, spans,
    svg("text", { y: 46 }, "The kernels of one call, in order"),
    svg("text", { x: width, y: 46, "text-anchor": "end" }, duration(profile.kernel_ms)));
}

// The rows on show. Each stands for some groups: several, where like layers are folded into one.
function rowsOfFlow() {
  if (state.query) {
    const matches = (node) => `${node.name} ${node.op}`.toLowerCase().includes(state.query);
    return groups.filter((group) => group.nodes.some(matches)).map((group) => ({ members: [group] }));
  }
  const rows = [];
  for (let id = main[0]?.id ?? groups.length; id < groups.length; ) {
    const repeat = report.repeats.find((each) => each.first === id);
    const { period, count } = repeat ?? { period: 1, count: 1 };
    const block = groups.slice(id, (id += period * count));
    if (repeat) rows.push({ fold: repeat, members: [], block });
    const shown = state.unfolded.has(repeat) ? block.length : period;
    for (let first = 0; first < shown; first++) {
      rows.push({ repeat, members: block.filter((_, position) => position % shown === first) });
    }
  }
  return rows;
}

// Each tensor gets the nearest lane that is free from its writer down to its last reader.
function wiresBetween(rows) {
  const rowOf = new Map(rows.flatMap((row, y) => row.members.map((group) => [group.id, y])));
  const readers = new Map();
  rows.forEach((row, y) => {
    for (const id of row.members[0]?.reads ?? []) {
      const from = rowOf.get(id);
      if (from < y) readers.set(from, [...(readers.get(from) ?? []), y]);
    }
  });
  const lanes = [];
  const wires = [];
  for (const [from, ends] of [...readers].sort((a, b) => a[1].at(-1) - a[0] - (b[1].at(-1) - b[0]))) {
    const last = ends.at(-1);
    let lane = 0;
    if (last > from + 1) {
      lane = 1 + lanes.findIndex((taken) => taken.every(([a, b]) => b <= from || a >= last));
      lane ||= lanes.push([]);
      lanes[lane - 1].push([from, last]);
    }
    wires.push(...ends.map((to) => ({ from, to, lane: to === from + 1 ? 0 : lane })));
  }
  return { wires, lanes: lanes.length };
}

function drawFlow() {
  const rows = rowsOfFlow();
  const { wires, lanes } = wiresBetween(rows);
  const height = 48;
  const step = Math.min(10, 120 / Math.max(lanes, 1));
  const spine = 22 + step * lanes;
  const middle = (y) => (y + 0.5) * height;
  const isChosen = (row) => row.members.some((group) => group.id === state.chosen);
  const paths = wires.map(({ from, to, lane }) => {
    const [x, top, bottom] = [spine - step * lane - (lane && 4), middle(from), middle(to)];
    const d = `M${spine} ${top}Q${x} ${top} ${x} ${top + 20}V${bottom - 20}Q${x} ${bottom} ${spine} ${bottom}`;
    return svg("path", { d, class: isChosen(rows[from]) || isChosen(rows[to]) ? "chosen" : "" });
  });
  const dots = rows.map((row, y) =>
    !row.fold && svg("circle", { cx: spine, cy: middle(y), r: 6, class: colour(row.members[0]) }));
  const slowest = largest(rows.map((row) => sum(row.members.map(msOf))));
  byId("flow").style.setProperty("--gutter", `${spine + 14}px`);
  byId("flow").replaceChildren(
    ...rows.map((row) => (row.fold ? foldRow(row) : groupRow(row, slowest, isChosen(row)))),
    svg("svg", { width: spine + 10, height: rows.length * height }, paths, dots));
  byId("matches").textContent = state.query ? `Groups found: ${rows.length}` : "";
}

function foldRow({ fold, block }) {
  const isOpen = state.unfolded.has(fold);
  const toggle = () => {
    state.unfolded[isOpen ? "delete" : "add"](fold);
    drawFlow();
  };
  return html("button", { class: "row fold", onclick: toggle, "aria-expanded": isOpen },
    html("span", {}, html("b", {}, `${fold.count} × `), `${fold.period} like kernels `,
      html("span", { class: "link" }, isOpen ? "Fold" : "Unfold")),
    html("span", { class: "time" }, profile && duration(sum(block.map(msOf)))));
}

function groupRow({ members, repeat }, slowest, isChosen) {
  const [group] = members;
  const ms = sum(members.map(msOf));
  const notes = [
    group.inside.length && `in ${group.inside.join(" / ")}`,
    group.phase === "init" && "once, in init",
    ...group.results.slice(0, 1).flatMap((result) => [result.type, result.stored_because]),
  ];
  const classes = ["row", repeat && "repeated", isChosen && "chosen"].filter(Boolean).join(" ");
  return html("button", { class: classes, "data-group": group.id, onclick: () => choose(group.id, true) },
    html("span", {}, chip(group), group.title),
    html("span", { class: "time" }, ms > 0 && duration(ms)),
    html("small", { class: "quiet" }, [`#${group.id}`, ...notes.filter(Boolean)].join("  ·  ")),
    ms > 0 && bar(ms / slowest, group));
}

function drawDetails() {
  const group = groups[state.chosen];
  const part = (title, contents) => contents.length > 0 && [html("h4", {}, title), contents];
  const names = (list) => list.map((name) => html("p", {}, html("code", {}, name)));
  const readers = groups.filter((other) => other.reads.includes(group.id));
  const linkTo = (other) => link(other.id, `#${other.id}${other.phase === "init" ? " (init)" : ""}`);
  const timing = group.profile;
  byId("details").replaceChildren(html("div", {},
    html("h3", {}, chip(group), `Group ${group.id}`),
    part("Measured", timing ? [`${duration(timing.ms)} · ${rounded(timing.gflops)} GFLOP/s · ` +
      `${rounded(timing.gigabytes_per_second)} GB/s`] : []),
    part("Why fusion ends here", group.results.map((result) =>
      html("p", {}, html("code", {}, result.type),
        result.bytes !== null && ` (${bytes(result.bytes)})`, ` is stored: ${result.stored_because}.`))),
    part("Reads", [...names(group.inputs), ...group.reads.map((id) => linkTo(groups[id]))]),
    part("Read by", readers.map(linkTo)),
    part("Outputs", names(group.outputs)),
    part(`Source nodes (${group.nodes.length})`, [html("ul", {}, group.nodes.map((node) =>
      html("li", {}, html("code", {}, node.name), " ", html("span", { class: "quiet" }, node.op))))]),
    group.kernel !== null && folded(`Kernel ${group.kernel}`, html("pre", {}, report.kernels[group.kernel]))));
}

function choose(id, keepsFocus) {
  state.chosen = id;
  drawFlow();
  drawDetails();
  if (keepsFocus) document.querySelector(".row.chosen").focus({ preventScroll: true });
}

function reveal(id) {
  state.query = byId("search").value = "";
  choose(id);
  (document.querySelector(".row.chosen") ?? byId("details")).scrollIntoView({ block: "center" });
}

function drawMemory() {
  const about = memory.is_estimate ? " Sizes that depend on data are guesses." : "";
  byId("memory-summary").append(
    `${memory.buffers.length} intermediate tensors of ${bytes(memory.unshared_bytes)} in all share ` +
    `${bytes(memory.arena_bytes)}. Each box is one, from the kernel that writes it to the last that ` +
    `reads it.${about}`);
  if (!memory.arena_bytes) return byId("memory-chart").remove();
  const [width, height, left, top] = [1200, 300, 70, 10];
  const x = (id) => left + ((width - left) * (id - main[0].id)) / main.length;
  const y = (offset) => top + height * (1 - offset / memory.arena_bytes);
  const rules = [0, 0.25, 0.5, 0.75, 1].map((share) => share * memory.arena_bytes).map((offset) => [
    svg("line", { x1: left, x2: width, y1: y(offset), y2: y(offset) }),
    svg("text", { x: left - 8, y: y(offset) + 4, "text-anchor": "end" }, bytes(offset)),
  ]);
  const boxes = memory.buffers.map((buffer) => {
    const group = groups[buffer.first];
    const [across, up] = [x(buffer.last + 1) - x(buffer.first), y(0) - y(buffer.bytes)];
    const box = { x: x(buffer.first), y: y(buffer.offset + buffer.bytes),
      width: Math.max(across - 1, 0.7 * across), height: Math.max(up - 1, 0.7) };
    return svg("rect", { ...box, class: colour(group), onclick: () => reveal(group.id) },
      svg("title", {}, `#${group.id} ${group.title}: ${bytes(buffer.bytes)} = ${buffer.size} bytes`));
  });
  const base = top + height + 20;
  const kinds = new Map(memory.buffers.map(({ first }) => [groups[first].kind, groups[first]]));
  byId("memory-chart").append(
    svg("svg", { class: "chart", viewBox: `0 0 ${width} ${base + 6}` }, rules, boxes,
      svg("text", { x: left, y: base }, `group ${main[0].id}`),
      svg("text", { x: width, y: base, "text-anchor": "end" }, `group ${main.at(-1).id}`)),
    html("div", { class: "quiet" }, "Written by ", [...kinds.values()].map(chip)));
}

function drawGuardsAndHost() {
  const rows = report.guards.map((guard) =>
    [html("code", {}, guard.condition), guard.kind, guard.origin, guard.reason]);
  byId("guards").append(
    html("p", { class: "quiet" }, rows.length
      ? "A call that breaks a requirement is refused. One that breaks an assumption runs on a second program."
      : "The operators require nothing of the sizes."),
    rows.length ? html("div", { class: "card" }, table(["Condition", "Kind", "From", "Why"], rows)) : "");
  const types = (tensors) => Object.entries(tensors).map(([name, type]) => `${name}: ${type}`);
  const listings = {
    Inputs: types(report.inputs),
    Outputs: types(report.outputs),
    "Init, which runs once": report.host.init,
    "Main, which runs in each call": report.host.main,
  };
  for (const [title, lines] of Object.entries(listings)) {
    byId("host").append(html("div", { class: "card" },
      folded(`${title} (${lines.length})`, html("pre", {}, lines.join("\n")))));
  }
}

drawHeader();
drawProfile();
drawMemory();
drawGuardsAndHost();
byId("search").oninput = (event) => {
  state.query = event.target.value.trim().toLowerCase();
  drawFlow();
};
if (groups.length) choose(profile?.kernels[0]?.group ?? (main[0] ?? groups[0]).id);
