// The list of sentences. Users' text enters the page as text nodes only.
"use strict";
const PAGE_SIZE = 25;
const CONTEXT_SEGMENTS = 2;
const MOST_DIFF_CELLS = 4e6;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
// Finds words in scripts without spaces, too.
const segmenter = Intl.Segmenter && new Intl.Segmenter(undefined, { granularity: "word" });

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function words(text) {
  return segmenter ? Array.from(segmenter.segment(text), (part) => part.segment) : text.split(/(\s+)/);
}

// For each of two lists, the places that belong to their longest common subsequence.
function commonPlaces(a, b) {
  const places = [new Set(), new Set()];
  if (a.length * b.length > MOST_DIFF_CELLS) return places;
  const longest = Array.from({ length: a.length + 1 }, () => new Uint32Array(b.length + 1));
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      const worth = a[i].trim() ? a.length : 1; // so that matching spaces never cost a matching word
      longest[i][j] = a[i] === b[j] ? longest[i + 1][j + 1] + worth : Math.max(longest[i + 1][j], longest[i][j + 1]);
    }
  }
  for (let i = 0, j = 0; i < a.length && j < b.length; ) {
    if (a[i] === b[j]) {
      places[0].add(i++);
      places[1].add(j++);
    } else if (longest[i + 1][j] >= longest[i][j + 1]) i++;
    else j++;
  }
  return places;
}

function wordDiff(first, second) {
  const sides = [words(first), words(second)];
  return commonPlaces(...sides).map((common, side) => {
    const text = element("dd", "");
    sides[side].forEach((word, place) => {
      text.append(common.has(place) || !word.trim() ? word : element(side ? "ins" : "del", "", word));
    });
    return text;
  });
}

function card(comparison, texts, [number, gain]) {
  const doc = texts.docs[number];
  const context = [];
  for (let n = Math.max(0, number - CONTEXT_SEGMENTS); n < number; n++) {
    if (doc !== null && texts.docs[n] === doc && texts.sources[n]) context.push(texts.sources[n]);
  }
  const lines = element("dl", "");
  const add = (name, text) => {
    text.dir = "auto";
    lines.append(element("dt", "", name), text);
  };
  if (context.length) add("context", element("dd", "context", context.join("\n")));
  if (texts.sources[number]) add("source", element("dd", "", texts.sources[number]));
  if (texts.references[number]) add("reference", element("dd", "", texts.references[number]));
  wordDiff(texts.first[number], texts.second[number]).forEach((text, side) => add(comparison.names[side], text));
  const amount = `${gain > 0 ? "+" : ""}${gain.toFixed(2)} ${comparison.metric}`;
  const heading = element("h3", "", element("b", gain > 0 ? "better" : gain < 0 ? "worse" : "level", amount));
  heading.append(` · segment ${number + 1}${doc === null ? "" : ` · document ${doc}`}`);
  if (texts.directions.length) heading.append(` · ${texts.directions[number]}`);
  return element("article", "", heading, lines);
}

function search() {
  const comparison = data.comparisons[byId("comparison").selectedIndex];
  const texts = Object.fromEntries(Object.entries(comparison.columns).map(([name, n]) => [name, data.columns[n]]));
  const fold = (text) => (text ?? "").normalize("NFC").toLowerCase();
  const query = fold(byId("search").value.trim());
  const side = Number(byId("side").value);
  const rows = comparison.rows.filter(
    ([number, gain]) =>
      (!side || gain * side > 0) && Object.values(texts).some((column) => fold(column[number]).includes(query)),
  );
  const list = byId("list");
  const showMore = () => {
    const shown = list.childElementCount;
    list.append(...rows.slice(shown, shown + PAGE_SIZE).map((row) => card(comparison, texts, row)));
    byId("more").hidden = list.childElementCount === rows.length;
  };
  byId("found").textContent = `${rows.length} of the ${comparison.rows.length} segments that differ`;
  byId("more").onclick = showMore;
  list.replaceChildren();
  showMore();
}

for (const id of ["comparison", "side", "search"]) byId(id).addEventListener("input", search);
search();
