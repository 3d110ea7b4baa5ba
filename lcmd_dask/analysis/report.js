"use strict";

// An item is a place in `data.ids`. The first `data.lists.length` items have lists of their own.
const data = JSON.parse(document.getElementById("data").textContent);
const numbered = (texts) => texts.map((text, item) => [text, item]);
const itemsById = new Map([...numbered(data.ids.map((id) => id.normalize("NFC"))), ...numbered(data.ids)]);
const RERANKED = 0;
const INPUT = 1;
const MATCHES_AT_ONCE = 10;
const TILES_AT_ONCE = 600;
const CARDS_AT_ONCE = 100;
const LONGEST_NAME = 26;

// Building blocks. Text only ever becomes text nodes and attribute values, never markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const byId = (id) => document.getElementById(id);
const box = (name, ...children) => html("div", { class: name }, children);
const card = (...children) => html("section", { class: "card" }, children);
const note = (...children) => html("p", { class: "note" }, children);
// A path wraps at its slashes, not in the middle of a name.
const wrapping = (text) => text?.split(/(?<=\/)/).map((part, place) => [place > 0 && html("wbr", {}), part]);
const small = (text) => text && html("small", {}, text);
const heading = (text, aside) => html("h2", {}, text, small(aside));
const whole = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) => `${Math.round(100 * share)}%`;
const meter = (share) => html("span", { class: "meter", style: `width:${100 * share}%` });
const legend = (entries) =>
  box("legend", Object.entries(entries).map(([name, text]) => html("span", {}, html("i", { class: name }), text)));

// The first entries, and a button that puts the next in its own place.
function paged(entries, draw, step) {
  const rest = entries.slice(step);
  const more = (event) => {
    event.stopPropagation();
    const next = paged(rest, draw, 2 * step).flat().filter(Boolean);
    event.target.replaceWith(...next);
    (next[0].querySelector("a") ?? next[0]).focus();
  };
  return [
    entries.slice(0, step).map((entry) => draw(entry)),
    rest.length > 0 && html("button", { type: "button", class: "more", click: more }, `Show more (${whole(rest.length)} left)`),
  ];
}

// A heading that ends in "#" is that of a column of numbers.
function table(headings, rows) {
  const kind = (column) => (headings[column].endsWith("#") ? { class: "number" } : {});
  return html("table", {},
    html("tr", {}, headings.map((text, column) => html("th", kind(column), text.replace(/#$/, "")))),
    rows.map((row) => html("tr", {}, row.map((cell, column) => html("td", kind(column), cell)))));
}

function roundSteps(largest) {
  const power = 10 ** Math.max(Math.floor(Math.log10(largest / 5)), 0);
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => largest / size <= 6);
  return Array.from({ length: Math.ceil(largest / step) + 1 }, (_, number) => number * step);
}

// `draw` is given the functions that place an x and a y value.
function chart({ xTitle, yTitle, xLargest, yLargest }, draw) {
  const [xSteps, ySteps] = [xLargest, yLargest].map((largest) => roundSteps(Math.max(largest, 1)));
  // As wide as it is shown, so that its text keeps its size.
  const width = Math.min(610, document.documentElement.clientWidth - 54);
  const x = (value) => 66 + ((width - 90) * value) / xSteps.at(-1);
  const y = (value) => 252 - (240 * value) / ySteps.at(-1);
  return svg("svg", { viewBox: `0 0 ${width} 296`, role: "img", "aria-label": `${yTitle} by ${xTitle}` },
    ySteps.map((value) => [
      svg("line", { x1: x(0), x2: x(xSteps.at(-1)), y1: y(value), y2: y(value) }),
      svg("text", { class: "left", x: 58, y: y(value) + 4 }, whole(value)),
    ]),
    xSteps.map((value) => svg("text", { x: x(value), y: 270 }, whole(value))),
    svg("text", { x: width / 2 + 21, y: 291 }, xTitle),
    svg("text", { transform: "translate(12 132) rotate(-90)" }, yTitle),
    draw(x, y));
}

// Items

const hasLists = (item) => item < data.lists.length;
const labelOf = (item) => data.labels?.[data.labelOf[item]];
const address = (item) => `#item=${encodeURIComponent(data.ids[item])}`;
const picture = (item, attributes = {}) =>
  data.pictures?.[item] && html("img", { alt: "", src: `data:image/webp;base64,${data.pictures[item]}`, ...attributes });

const isMissing = (item) => data.pictures?.[item] === null;

// What fits under a tile and is no other item's: the end of the id, or else where it first differs.
function shortNames() {
  const shared = data.ids.map(() => 0);
  const sorted = [...data.ids.keys()].sort((a, b) => (data.ids[a] < data.ids[b] ? -1 : 1));
  sorted.slice(1).forEach((item, place) => {
    let length = 0;
    while (length < data.ids[item].length && data.ids[item][length] === data.ids[sorted[place]][length]) length++;
    for (const each of [item, sorted[place]]) shared[each] = Math.max(shared[each], length);
  });
  const piece = (id, end) => `${end > LONGEST_NAME ? "…" : ""}${id.slice(Math.max(end - LONGEST_NAME, 0), end)}${end < id.length ? "…" : ""}`;
  const distinct = (names, other) => {
    const equals = Map.groupBy(names, (name) => name);
    return names.map((name, item) => (equals.get(name).length > 1 ? other(name, item) : name));
  };
  const ends = data.ids.map((id) => piece(id, id.length));
  const names = distinct(ends, (_, item) => piece(data.ids[item], Math.min(shared[item] + 10, data.ids[item].length)));
  return distinct(names, (name, item) => `${item}: ${name.slice(-20)}`);
}
const names = shortNames();

function findItem(id) {
  const clipped = [...data.ids.keys()].filter((item) => {
    const [head, tail] = data.ids[item].split("…");
    return tail && id.length > data.ids[item].length && id.startsWith(head) && id.endsWith(tail);
  });
  return itemsById.get(id) ?? itemsById.get(id.normalize("NFC")) ?? (clipped.length === 1 ? clipped[0] : undefined);
}

function verdict(query, item) {
  if (labelOf(query) === undefined || labelOf(item) === undefined) return "";
  return data.labelOf[query] === data.labelOf[item] ? "hit" : "miss";
}

function tile(item, { marks = [], badge = "", details = [] } = {}) {
  const face = picture(item, { class: "face" });
  const title = [data.ids[item], labelOf(item), ...details].filter(Boolean).join("\n");
  return html("a", { class: ["tile", ...marks].join(" "), href: address(item), title, "data-item": item },
    face || html("span", { class: "face" }, isMissing(item) ? "missing" : names[item]),
    badge && html("span", { class: "badge" }, badge),
    html("span", { class: "caption" }, face || isMissing(item) ? wrapping(names[item]) : labelOf(item)));
}

const tiles = (items) => box("tiles", paged(items, tile, TILES_AT_ONCE));
// A tile beside its whole id.
const entry = (item, ...facts) =>
  box("entry", tile(item), html("div", {}, html("p", { class: "id" }, data.ids[item]), facts));

function movement(query, place) {
  const was = data.was[query][place];
  const details = [`score ${data.scores[query][place]}`, was ? `rank ${was} in the input` : "far down in the input"];
  return { details, badge: !was ? "new" : was > data.length ? `was ${was}` : "" };
}

function strip(query, list, title, aside) {
  const items = data.lists[query][list];
  const hits = items.filter((item) => verdict(query, item) === "hit").length;
  return box(list === RERANKED ? "strip reranked" : "strip",
    html("h3", {}, title, small(aside), labelOf(query) !== undefined && small(`${hits} of ${items.length} hits`)),
    items.map((item, place) => tile(item, {
      marks: [verdict(query, item), data.neighbourhood[query].includes(item) ? "san" : ""],
      ...(list === RERANKED && movement(query, place)),
    })));
}

function strips(query, withMeasures) {
  const own = (withMeasures ? data.ownLists : []).map(({ measure }, place) =>
    strip(query, INPUT + 1 + place, data.measures[measure].name, `weight ${percent(data.measures[measure].weight)}`));
  const input = data.measures.length > 1 ? `${data.measures.length} measures fused` : data.measures[0].name;
  return box("strips", strip(query, RERANKED, "Re-ranked"), strip(query, INPUT, "Input", input), own);
}

const marksLegend = () => legend({
  san: "in its SAN neighbourhood",
  ...(data.labels && { hit: "same label", miss: "another label" }),
});

// Views

function queryCard(item, ...more) {
  const cluster = data.clusterOf?.[item];
  return html("section", { class: "card query" },
    picture(item),
    html("div", {},
      heading(data.ids[item]),
      box("chips",
        isMissing(item) && html("span", { class: "worse" }, "its file is missing"),
        labelOf(item) !== undefined && html("span", {}, `label: ${labelOf(item)}`),
        cluster >= 0 && html("a", { href: `#cluster=${cluster}` }, `cluster ${cluster}`),
        hasLists(item) && html("span", {}, `neighbourhood of ${data.neighbourhoodSizes[item]}`)),
      more));
}

function itemView(item) {
  if (hasLists(item)) {
    const reordered = data.ownLists.some(({ exact }) => !exact);
    return [
      queryCard(item, marksLegend()),
      card(strips(item, true), note(
        "Best first. Point at an item to find it in the other rows, and click it to go on from there.",
        " A badge marks what re-ranking brought up from further down.",
        reordered && " A measure's row is its choice among the input's nearest.")),
    ];
  }
  const listing = data.lists
    .map((lists, query) => ({ query, place: Math.min(...lists.map((list) => list.indexOf(item)).filter((at) => at >= 0)) }))
    .filter(({ place }) => place < Infinity)
    .sort((a, b) => a.place - b.place);
  return [
    queryCard(item, note("This item's own lists are not in the sample. ", command("export"), " writes every list.")),
    listing.length > 0 && card(heading("Items that list it"), tiles(listing.map(({ query }) => query))),
  ];
}

function changedView() {
  const { items, about: added, mean } = data.changed;
  return [
    note(`On average, re-ranking replaced ${mean.toFixed(1)} of a list's first ${data.length} items.`),
    marksLegend(),
    items.map((item, place) => hasLists(item) && card(
      box("tiles", tile(item), html("div", {},
        html("h2", {}, html("a", { href: address(item) }, data.ids[item]), small(labelOf(item))),
        note(`${added[place]} of its first ${data.length} are new`))),
      strips(item, false))),
  ];
}

const absent = (gallery) => card(note(gallery.absent[0].toUpperCase() + gallery.absent.slice(1)));
const firstOf = (shown, count) => shown < count && ` This sample has ${whole(shown)} of them.`;
const someOf = (shown, size) => (shown < size ? `${whole(shown)} of ${counted(size, "item")}` : counted(size, "item"));
const fileSize = (bytes) => (bytes < 1e6 ? `${(bytes / 1e3).toFixed(1)} kB` : `${(bytes / 1e6).toFixed(1)} MB`);
const among = (searched) => (searched < data.count ? `, from a search of ${counted(searched, "item")}` : "");
const command = (name) => html("code", {}, `lcmd ${name}`);

const clusterMembers = Map.groupBy(data.ids.keys(), (item) => data.clusterOf?.[item]);

function clustersView() {
  const { count, kept, groups } = data.clusters;
  const largest = new Set(groups.map(({ number }) => number));
  const others = Object.entries(data.clusterSizes)
    .map(([number, size]) => ({ number: Number(number), size, items: clusterMembers.get(Number(number)).slice(0, 10) }))
    .filter(({ number }) => !largest.has(number))
    .sort((a, b) => b.size - a.size);
  const draw = ({ number, size, items, label, share }) => html("section", { class: "card gallery" },
    html("h3", {},
      html("a", { href: `#cluster=${number}` }, `Cluster ${number}`, small(`${counted(size, "item")} ›`)),
      label !== undefined && small(`${percent(share)} ${data.labels[label]}`)),
    tiles(items));
  return [
    note(`${counted(count, "cluster")}, `,
      kept ? "as the store keeps them." : ["a number suggested for this report: ", command("cluster"), " can set another."],
      firstOf(groups.length + others.length, count)),
    paged([...groups, ...others], draw, CARDS_AT_ONCE),
  ];
}

const notHere = (what) => card(note(`This report has no ${what}.`,
  data.ids.length < data.count && " It shows only a sample of the collection."));

function clusterView(number) {
  if (!Object.hasOwn(data.clusterSizes ?? {}, number)) return notHere(`cluster “${number}”`);
  const members = clusterMembers.get(Number(number));
  return card(heading(`Cluster ${number}`, someOf(members.length, data.clusterSizes[number])), tiles(members));
}

function duplicatesView() {
  const { count, searched, members, groups, unreadable } = data.duplicates;
  const lost = unreadable > 0 && ` ${counted(unreadable, "file")} could not be compared: missing or unreadable.`;
  if (!count) return card(note(`No near-duplicates were found${among(searched)}.`, lost));
  const copy = ([item, [keep, reason, width, height, bytes]]) => entry(item,
    width > 0 && note(`${whole(width)} × ${whole(height)} pixels, ${fileSize(bytes)}`),
    html("p", { class: keep ? "keep" : "note" }, keep ? `Keep: ${reason}` : `Copy: ${reason}`));
  const draw = ({ number, size, items, about }) => card(
    html("h3", {}, `Group ${number}`, small(someOf(items.length, size))),
    paged(items.map((item, place) => [item, about[place]]), copy, 20));
  return [
    note(`${counted(members, "item")} in ${counted(count, "group")}${among(searched)}.`,
      firstOf(groups.length, count), lost, " ", command("duplicates --details"), " writes them all."),
    box("columns", paged(groups, draw, CARDS_AT_ONCE)),
  ];
}

function outliersView() {
  const { count, threshold, items, about } = data.outliers;
  const part = (title, text, far) => {
    const places = [...items.keys()].filter((place) => about[place][1] === far);
    const draw = (place) => tile(items[place], { badge: about[place][0].toFixed(2) });
    return places.length > 0 && html("section", { class: "card gallery" },
      heading(title), note(text, far && firstOf(places.length, count)), box("tiles", paged(places, draw, TILES_AT_ONCE)));
  };
  return [
    note(`${counted(count, "outlier")}${among(data.surveyed)}. An ordinary item scores 0, and one whose 10th neighbour is about as far as any item scores 1.`),
    part("Outliers", [`Scores above ${threshold}. `, command("outliers"), " writes them all."], true),
    part("Next most isolated", "Not far enough out to count.", false),
  ];
}

function doubtsView() {
  const { count, items, about } = data.doubts;
  if (!count) return card(note("Every label agrees with its neighbours."));
  const draw = (place) => card(entry(items[place],
    html("p", {}, "Labelled ", html("strong", {}, labelOf(items[place])), ", but its neighbours say ",
      html("strong", {}, data.labels[about[place].label])),
    note(`doubt ${about[place].doubt.toFixed(2)}`)));
  return [
    note(`${counted(count, "label")} may be wrong, the most doubtful first.`, firstOf(items.length, count), " ", command("label"), " writes them all."),
    box("columns", paged([...items.keys()], draw, CARDS_AT_ONCE)),
  ];
}

function qualityView() {
  const { queries, input, reranked, figures } = data.quality;
  const curves = (title, xTitle, key) => card(
    heading(title),
    legend({ reranked: "re-ranked", input: "input" }),
    chart({ xTitle, yTitle: "precision, %", xLargest: Math.max(input[key].at(-1), reranked[key].at(-1)), yLargest: 100 },
      (x, y) => Object.entries({ input, reranked }).map(([name, curve]) => svg("polyline", {
        class: name,
        points: curve[key].map((value, place) => `${x(value)},${y(curve.precision[place])}`).join(" "),
      }))));
  const rows = figures.map(([name, before, after, gain]) =>
    [name, before, after, html("span", { class: gain > 0 ? "better" : gain < 0 ? "worse" : "" }, gain)]);
  return [
    note(`Means over ${counted(queries, "labelled item")}, with lists of ${whole(data.top)}.`),
    box("columns", curves("Precision along the list", "results, k", "cuts"), curves("Precision and recall", "recall, %", "recall")),
    box("columns", card(table(["figure", "input#", "re-ranked#", "change#"], rows))),
  ];
}

function sizesCard() {
  const bars = (x, y) => data.sizes.map((items, size) => items > 0 && svg("rect",
    { x: x(size - 0.4), width: x(0.8) - x(0), y: y(items), height: y(0) - y(items) },
    svg("title", {}, `${counted(items, "item")} with ${size}`)));
  const rows = Object.entries(data.neighbourhoods).map(([name, sizes]) => [name, sizes.mean_size, percent(sizes.fallback_share)]);
  return card(
    heading("Neighbourhood sizes"),
    chart({ xTitle: "items in the SAN neighbourhood", yTitle: "items", xLargest: data.sizes.length - 1, yLargest: Math.max(...data.sizes) }, bars),
    table(["distance", "mean size#", "fell back on the mean#"], rows));
}

function runView() {
  const seconds = data.stages.map(([, taken]) => taken);
  const longest = Math.max(...seconds, 1e-9);
  const { count, files } = data.skipped;
  return box("columns",
    card(heading("Measures"), table(["measure", "metric", "width#", "missing#", "weight#", ""], data.measures.map(
      (m) => [m.name, m.metric, whole(m.width), whole(m.missing), percent(m.weight), meter(m.weight)]))),
    card(heading("Skipped files", count > files.length ? `the first ${files.length} of ${whole(count)}` : ""),
      count ? table(["file", "reason"], files) : note("None.")),
    sizesCard(),
    card(heading("Time per stage", `${seconds.reduce((a, b) => a + b, 0).toFixed(1)} s in all`),
      table(["stage", "seconds#", ""], data.stages.map(([name, taken]) => [name, taken.toFixed(2), meter(taken / longest)]))));
}

// Navigation

const TABS = {
  item: { title: "Neighbours" },
  changed: { title: "Changed most", view: changedView },
  clusters: { title: "Clusters", view: clustersView },
  duplicates: { title: "Duplicates", view: duplicatesView },
  outliers: { title: "Outliers", view: outliersView },
  ...(data.doubts && { doubts: { title: "Doubtful labels", view: doubtsView } }),
  ...(data.quality && { quality: { title: "Quality", view: qualityView } }),
  run: { title: "Run", view: runView },
};
const FIRST = data.lists.length < data.count ? Math.min(data.changed.items.length, data.lists.length - 1) : 0;
let current = FIRST;

function route() {
  const [[key, value] = []] = new URLSearchParams(location.hash.slice(1));
  if (key === "cluster") return ["clusters", clusterView(value)];
  if (TABS[key]?.view) return [key, data[key]?.absent ? absent(data[key]) : TABS[key].view()];
  const item = key === "item" ? findItem(value) : FIRST;
  if (item === undefined) return ["item", notHere(`item “${value}”`)];
  return ["item", itemView((current = item))];
}

// The tabs are made once, so that one of them can keep the focus.
const tabs = Object.entries(TABS).map(([key, { title }]) =>
  html("a", { href: `#${key}`, "data-view": key }, title, data[key]?.count > 0 && small(whole(data[key].count))));

function show(event) {
  const [active, view] = route();
  for (const tab of tabs) {
    if (tab.dataset.view === active) tab.setAttribute("aria-current", "page");
    else tab.removeAttribute("aria-current");
  }
  tabs[0].href = address(current);
  byId("view").replaceChildren();
  fill(byId("view"), {}, [view]);
  byId("matches").hidden = true;
  if (event && !tabs.includes(document.activeElement)) byId("view").focus({ preventScroll: true });
  scrollTo(0, 0);
}

const folded = (text) => text.normalize("NFC").toLowerCase();

function search() {
  const wanted = folded(byId("search").value.trim());
  const closeness = (item) => {
    const id = folded(data.ids[item]);
    return [id === wanted, `/${id}`.includes(`/${wanted}`), id.includes(wanted), folded(labelOf(item) ?? "").includes(wanted)].indexOf(true);
  };
  const found = [...data.ids.keys()]
    .map((item) => [closeness(item), item])
    .filter(([grade]) => grade >= 0)
    .sort((a, b) => a[0] - b[0]);
  byId("matches").replaceChildren();
  fill(byId("matches"), {}, [
    paged(found, ([, item]) =>
      html("a", { href: address(item), click: () => (byId("matches").hidden = true) },
        picture(item), html("span", {}, data.ids[item]), small(labelOf(item))), MATCHES_AT_ONCE),
    !found.length && note(data.ids.length < data.count ? "Nothing in this sample matches." : "Nothing matches."),
  ]).hidden = !wanted;
}

function stepThroughMatches(event) {
  const stops = [byId("search"), ...byId("matches").querySelectorAll("a, button")];
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.key === "Escape") {
    byId("search").focus();
    byId("matches").hidden = true;
  }
  if (!step) return;
  event.preventDefault();
  stops[stops.indexOf(document.activeElement) + step]?.focus();
}

function markSame(event) {
  const item = event.target.closest(".tile")?.dataset.item;
  for (const other of byId("view").querySelectorAll(".strip .tile")) {
    other.classList.toggle("same", other.dataset.item === item);
  }
}

document.title = `${data.name} · lcmd report`;
byId("name").textContent = data.name;
byId("summary").textContent = [
  counted(data.count, data.pictures ? "image" : "item"),
  counted(data.measures.length, "measure"),
  `${data.preset} preset`,
  `${data.mode} mode`,
  `generation ${data.generation}`,
].join(" · ");
if (data.lists.length < data.count) {
  fill(byId("sampled"), {}, [
    `To stay quick and under 20 MB, this report shows a sample: ${whole(data.ids.length)} of the ${whole(data.count)} items, `,
    `${whole(data.lists.length)} of them with their lists.`,
    data.surveyed < data.count && ` Its figures come from a survey of ${counted(data.surveyed, "item")}.`,
  ]).hidden = false;
}
byId("tabs").append(...tabs);
fill(byId("search"), { input: search, focus: search }, []);
fill(byId("finder"), {
  keydown: stepThroughMatches,
  submit: (event) => {
    event.preventDefault();
    if (byId("search").value.trim()) byId("matches").querySelector("a")?.click();
  },
}, []);
byId("random").addEventListener("click", () => (location.hash = address(Math.floor(Math.random() * data.lists.length))));
byId("view").addEventListener("mouseover", markSame);
// A browser leaves a tile where it is if some of it shows, even under a row's heading.
byId("view").addEventListener("focusin", ({ target }) =>
  target.matches(".tile:focus-visible") && target.scrollIntoView({ block: "nearest", inline: "nearest" }));
addEventListener("click", (event) => event.target.closest("#finder") || (byId("matches").hidden = true));
addEventListener("hashchange", show);
show();
