// The chart and the tree. Only what is visible has elements, so a large report stays smooth.

const LEVELS = 6;
const NARROWEST = 0.002;
const NARROWEST_LABELLED = 0.05;
const ROW_HEIGHT = 24;
const HUES = {
  module: 265, optimizer: 290, tensor: 210, array: 190, sparse: 190, loader: 150, dataset: 130,
  frame: 45, table: 45, column: 35, container: 20, text: 340, bytes: 340,
};

const byId = (id) => document.getElementById(id);
const [chart, trail, tree, search, details] = ["chart", "trail", "tree", "search", "details"].map(byId);
const data = JSON.parse(byId("data").textContent);

const nodes = [];
const byPath = new Map();
const whole = { path: "everything", what: "", bytes: 0, depth: -1, children: [], alsoAt: [] };
const lineage = [whole];
for (const [depth, path, what, kind, bytes, retained, memory, alsoAt] of data.rows) {
  const parent = lineage[depth];
  const node = { depth, path, what, kind, bytes, retained, memory, alsoAt, parent, children: [] };
  node.id = `node${nodes.push(node)}`;
  parent.children.push(node);
  lineage[depth + 1] = node;
  for (const alias of alsoAt) if (!byPath.has(alias)) byPath.set(alias, node);
  byPath.set(path, node);
}
whole.bytes = whole.children.reduce((sum, root) => sum + root.bytes, 0);
const top = whole.children.length > 1 ? whole : nodes[0];
if (top !== whole) top.parent = undefined;
for (const [path, delta] of data.changes ?? []) {
  const node = byPath.get(path);
  if (node?.path === path) node.delta = delta;
}

let zoomed = top;
let selected = nodes[0];
let rows = [];

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  if (!power) return `${bytes} B`;
  return `${(bytes / 1024 ** power).toFixed(1)} ${["KiB", "MiB", "GiB", "TiB"][power - 1]}`;
}

const change = (delta) => (delta < 0 ? "-" : "+") + size(Math.abs(delta));
const trend = (delta) => (delta > 0 ? "grew" : "shrank");

function ancestors(node) {
  const found = [];
  for (let above = node.parent; above; above = above.parent) found.push(above);
  return found.reverse();
}

function shortName(node) {
  const above = node.parent?.path;
  const rest = above && node.path.startsWith(above) ? node.path.slice(above.length) : "";
  return /^[.[]/.test(rest) ? rest : node.path;
}

function drawChart() {
  const bars = [];
  let levels = 1;
  const place = (node, level, left, inherited) => {
    const share = node.bytes / Math.max(zoomed.bytes, 1);
    if (share < NARROWEST && node !== zoomed) return;
    const delta = node.delta ?? inherited;
    const bar = element("div", { title: `${node.path}\n${size(node.bytes)}  ${node.what}` });
    if (share >= NARROWEST_LABELLED || node === zoomed) {
      bar.append(element("b", {}, level ? shortName(node) : node.path), ` ${size(node.bytes)}`);
    }
    bar.style.cssText = `left:${left * 100}%;width:${(share || 1) * 100}%;top:${level * 28}px`;
    const hue = data.changes ? delta && (delta > 0 ? 5 : 140) : HUES[node.kind];
    bar.classList.toggle("plain", !hue);
    bar.classList.toggle("selected", node === selected);
    bar.style.setProperty("--hue", hue || 220);
    bar.onclick = () => show(node, node === zoomed ? node.parent : node);
    bars.push(bar);
    levels = Math.max(levels, level + 1);
    for (const child of level + 1 < LEVELS ? node.children : []) {
      place(child, level + 1, left, delta);
      left += child.bytes / Math.max(zoomed.bytes, 1);
    }
  };
  place(zoomed, 0, 0, ancestors(zoomed).find((node) => node.delta)?.delta);
  chart.style.minHeight = `${Math.max(levels * 28, chart.offsetHeight)}px`; // zooming moves nothing
  chart.replaceChildren(...bars);
  const steps = [...ancestors(zoomed), zoomed].slice(-12);
  trail.replaceChildren(
    ...steps.map((node) => element("button", { onclick: () => show(node, node) }, shortName(node))),
  );
}

function listRows() {
  const query = search.value.trim().toLowerCase();
  if (query) {
    const matches = (node) =>
      (node.text ??= [node.path, node.what, ...node.alsoAt].join("\n").toLowerCase()).includes(query);
    rows = nodes.filter(matches).sort((a, b) => b.bytes - a.bytes);
  } else {
    rows = [];
    for (const pending = [...whole.children].reverse(); pending.length; ) {
      const node = pending.pop();
      rows.push(node);
      if (node.open) pending.push(...[...node.children].reverse());
    }
  }
  byId("count").textContent = query ? `${rows.length.toLocaleString("en")} found.` : "";
}

function drawRow(node, position) {
  const flat = Boolean(search.value.trim());
  const opens = !flat && node.children.length > 0;
  const toggle = element("span", { className: opens ? "toggle" : "leaf" });
  const meter = element("span", { className: "size" }, size(node.bytes));
  meter.style.setProperty("--share", `${(100 * node.bytes) / Math.max(whole.bytes, 1)}%`);
  const name = element("code", {}, flat ? node.path : shortName(node));
  const row = element("div", { id: node.id, role: "treeitem" }, meter, toggle, name);
  if (node.delta) row.append(element("span", { className: trend(node.delta) }, change(node.delta)));
  if (node.alsoAt.length) row.append(element("span", { className: "tag" }, "shared"));
  row.append(element("small", {}, node.what));
  row.style.top = `${position * ROW_HEIGHT}px`;
  toggle.style.marginLeft = `${flat ? 0 : Math.min(node.depth, 20) * 14}px`;
  row.ariaLevel = flat ? 1 : node.depth + 1;
  row.ariaSelected = node === selected;
  if (opens) row.ariaExpanded = Boolean(node.open);
  row.onclick = (event) => {
    if (opens && (event.target === toggle || node === selected)) node.open = !node.open;
    select(node);
  };
  return row;
}

function drawTree() {
  const first = Math.max(Math.floor(tree.scrollTop / ROW_HEIGHT) - 5, 0);
  const shown = rows.slice(first, first + Math.ceil(tree.clientHeight / ROW_HEIGHT) + 10);
  const canvas = element("div", { role: "none" }, ...shown.map((node, n) => drawRow(node, first + n)));
  canvas.style.height = `${rows.length * ROW_HEIGHT}px`;
  tree.replaceChildren(canvas);
  tree.setAttribute("aria-activedescendant", selected.id);
}

function drawDetails() {
  const facts = [
    ["Size", `${size(selected.bytes)} (${selected.bytes.toLocaleString("en")} bytes)`],
    ["Saved if dropped", size(selected.retained)],
  ];
  if (selected.memory !== null) facts.push(["In memory", size(selected.memory)]);
  if (selected.delta) facts.push(["Change", change(selected.delta)]);
  const links = selected.alsoAt.map((path) => element("button", { className: "path" }, path));
  if (links.length) facts.push(["Also at", ...links]);
  const shared = borrowed.get(selected) ?? [];
  if (shared.length) {
    facts.push(["Also holds", ...shared.slice(0, 20).map((n) => element("button", { className: "path" }, n.path))]);
  }
  const terms = facts.flatMap(([term, ...values]) => [element("dt", {}, term), element("dd", {}, ...values)]);
  details.replaceChildren(
    element("h3", {}, element("code", {}, selected.path)),
    element("p", {}, selected.what),
    element("dl", {}, ...terms),
  );
}

// A shared object is listed once. Each of its other paths leads to the holder at that path.
function holderAt(path) {
  for (let end = path.length - 1; end > 0; end--) {
    const node = ".[".includes(path[end]) && byPath.get(path.slice(0, end));
    if (node) return node;
  }
}

const borrowed = new Map();
for (const node of nodes) {
  for (const holder of new Set(node.alsoAt.map(holderAt))) {
    if (!borrowed.has(holder)) borrowed.set(holder, []);
    if (holder !== node.parent) borrowed.get(holder).push(node);
  }
}

function select(node) {
  selected = node;
  listRows();
  drawTree();
  const offset = rows.indexOf(node) * ROW_HEIGHT;
  if (offset >= 0) {
    tree.scrollTop = Math.min(Math.max(tree.scrollTop, offset + ROW_HEIGHT - tree.clientHeight), offset);
  }
  drawTree();
  drawDetails();
  drawChart();
}

function show(node, zoomTo = zoomed) {
  zoomed = zoomTo;
  search.value = "";
  for (const above of ancestors(node)) above.open = true;
  select(node === whole ? nodes[0] : node);
}

function step(by) {
  const row = rows[Math.max(Math.min(rows.indexOf(selected) + by, rows.length - 1), 0)];
  if (row) select(row);
}

function setOpen(open) {
  selected.open = open;
  select(selected);
}

const KEYS = {
  ArrowDown: () => step(1),
  ArrowUp: () => step(-1),
  PageDown: () => step(12),
  PageUp: () => step(-12),
  Home: () => step(-rows.length),
  End: () => step(rows.length),
  ArrowRight: () => selected.children.length && (selected.open ? step(1) : setOpen(true)),
  ArrowLeft: () => (selected.open ? setOpen(false) : show(selected.parent ?? selected)),
  Enter: () => show(selected, selected),
  Escape: () => show(selected, zoomed.parent),
};

tree.onscroll = drawTree;
tree.onkeydown = (event) => {
  if (!KEYS[event.key]) return;
  event.preventDefault();
  KEYS[event.key]();
};
search.oninput = () => {
  tree.scrollTop = 0;
  listRows();
  select(search.value.trim() && rows.length ? rows[0] : selected);
};
search.onkeydown = (event) => {
  if (!["Enter", "ArrowDown"].includes(event.key)) return;
  event.preventDefault();
  tree.focus();
};
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === search) return;
  event.preventDefault();
  search.focus();
});
document.addEventListener("click", ({ target }) => {
  if (!target.matches("button.path")) return;
  const path = target.textContent;
  const node = byPath.get(path);
  show((node?.path === path ? node : holderAt(path)) ?? node ?? selected, top);
  tree.focus();
});

for (let node = nodes[0]; node; node = node.children.find((child) => child.bytes > node.bytes * 0.9)) {
  node.open = true;
}
select(selected);
