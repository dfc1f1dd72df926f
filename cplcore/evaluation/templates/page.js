
// One output against another: the verdicts, which report.py worked out, and the sentences.
const FIRST_CARDS = 2;
const MORE_CARDS = 10;
const CONTEXT_SEGMENTS = 2;
const [DOC, DIRECTION, SOURCE, REFERENCE] = [0, 1, 2, 3];
const byId = (id) => document.getElementById(id);
const fixed = (value, digits = 2) => (value === null ? "n/a" : value.toFixed(digits));
const signed = (value) => (value > 0 ? "+" : "") + fixed(value);
const listed = (names) => new Intl.ListFormat("en").format(names);
const shade = (verdict) => (verdict === "better" || verdict === "worse" ? verdict : "level");
let data;

function chosen() {
  const [system, baseline] = ["system", "baseline"].map((id) => data.outputs[byId(id).selectedIndex]);
  return { system, baseline, view: data.views[byId("direction").selectedIndex] };
}

function gaps(view, system, baseline) {
  const isReversed = system.place < baseline.place;
  const pair = view.pairs[isReversed ? [system.place, baseline.place] : [baseline.place, system.place]];
  return Object.entries(pair ?? {}).map(([metric, [difference, margin, verdict]]) => ({
    metric,
    margin,
    difference: isReversed && difference ? -difference : difference,
    verdict: (isReversed && { better: "worse", worse: "better" }[verdict]) || verdict,
  }));
}

function answer(found, system, baseline) {
  if (system === baseline) return ["Choose two different outputs."];
  if (!found.length) return ["These two cannot be compared: they were not scored alike on the same test set."];
  const openings = {
    better: ["Better", " on "],
    worse: ["Worse", " on "],
    "cannot tell": ["Cannot tell", " on "],
    undefined: ["No score", " for "],
  };
  return Object.entries(openings).flatMap(([verdict, [opening, link]]) => {
    const metrics = found.filter((gap) => gap.verdict === verdict).map((gap) => gap.metric);
    const why = verdict === "cannot tell" ? ": a difference of this size could be chance" : "";
    return metrics.length ? [element("b", shade(verdict), opening), `${link}${listed(metrics)}${why}. `] : [];
  });
}

function intervalBar({ metric, difference, margin, verdict }) {
  const bar = element("div", `interval ${shade(verdict)}`);
  if (difference === null || margin === null) return bar;
  const scale = 46 / (Math.abs(difference) + margin || 1);
  const middle = 50 + scale * difference * (data.lowerIsBetter.includes(metric) ? -1 : 1);
  const [zero, range, point] = ["zero", "range", "point"].map((name) => element("i", name));
  Object.assign(range.style, { left: `${middle - scale * margin}%`, width: `${2 * scale * margin}%` });
  point.style.left = `${middle}%`;
  bar.append(zero, range, point);
  return bar;
}

function metricRow(gap, { view, system, baseline }) {
  const { metric, difference, margin, verdict } = gap;
  const [ours, theirs] = [system, baseline].map((output) => fixed(view.scores[output.place][metric]));
  const name = element("div", "", element("b", "", metric));
  if (data.lowerIsBetter.includes(metric)) name.append(element("small", "", "lower is better"));
  let detail = `${ours} against ${theirs}.`;
  if (difference !== null && margin === null) detail += " The test set is too small for an interval.";
  else if (difference !== null) {
    detail += ` 95% interval: ${signed(difference - margin)} to ${signed(difference + margin)}`;
    const holdsZero = Math.abs(difference) <= margin;
    detail += verdict !== "cannot tell" ? "." : holdsZero ? ", which holds 0." : ", but from too little text.";
  }
  const amount = element("b", shade(verdict), difference === null ? verdict : `${signed(difference)}, ${verdict}`);
  return element("div", "metric", name, intervalBar(gap), element("div", "", amount, element("small", "", detail)));
}

function fillTable(table, header, rows) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell, n) => element(tag, n ? "number" : "", cell)));
  table.replaceChildren(row("th", header), ...rows.map((cells) => row("td", cells)));
}

function showChecks({ view, system, baseline }) {
  const outputs = [...new Set([system, baseline])];
  const rows = outputs.map(({ name, place }) => {
    const { length_ratio: ratio, shares } = view.checks[place];
    const percents = Object.values(shares).map((share) => (share === null ? "n/a" : `${fixed(100 * share, 1)}%`));
    return [name, fixed(ratio), ...percents];
  });
  fillTable(byId("checks"), ["", "length", ...Object.keys(view.checks[system.place].shares)], rows);
  byId("unit").firstElementChild.textContent = view.checks[system.place].relative_to;
  const warnings = outputs.filter((output) => output.warning);
  byId("cautions").replaceChildren(...warnings.map((output) => element("p", "caution", `${output.warning}.`)));
}

// Every other system against the baseline's output of the same condition, or else the chosen one.
function showOthers({ view, baseline }) {
  const own = data.outputs.filter((output) => output.system === baseline.system);
  const pairs = data.outputs
    .filter((output) => !own.includes(output))
    .map((output) => [output, own.find((other) => other.key === output.key) ?? baseline]);
  const found = pairs.map((pair) => gaps(view, ...pair));
  const metrics = [...new Set(found.flat().map((gap) => gap.metric))];
  const rows = pairs.map(([output, rival], n) => {
    const link = element("button", "", output.name);
    link.onclick = () => choose({ system: output.place, baseline: rival.place });
    const cells = metrics.map((metric) => {
      const gap = found[n].find((own) => own.metric === metric);
      if (!gap) return "not comparable";
      const interval = element("small", "", gap.margin === null ? "" : ` ±${fixed(gap.margin)}`);
      return element("span", shade(gap.verdict), signed(gap.difference), interval, ` ${gap.verdict}`);
    });
    return [link, rival.name, ...cells];
  });
  byId("others").hidden = rows.length < 2;
  byId("others").querySelector("summary").textContent = `Every system against ${baseline.system}`;
  fillTable(byId("others").querySelector("table"), ["output", "against", ...metrics], rows);
}

function card(rows, number, gain, { system, baseline }) {
  const row = rows[number];
  const earlier = rows.slice(Math.max(0, number - CONTEXT_SEGMENTS), number);
  const context = earlier.filter((own) => row[DOC] !== null && own[DOC] === row[DOC] && own[SOURCE]);
  const lines = element("dl", "");
  const add = (name, text) => {
    text.dir = "auto";
    lines.append(element("dt", "", name), text);
  };
  if (context.length) add("context", element("dd", "context", context.map((own) => own[SOURCE]).join("\n")));
  if (row[SOURCE]) add("source", element("dd", "", row[SOURCE]));
  if (row[REFERENCE]) add("reference", element("dd", "", row[REFERENCE]));
  wordDiff(row[baseline.column], row[system.column]).forEach((text, side) => {
    const output = side ? system : baseline;
    const seed = output.seeds.length ? `, seed ${output.seeds[0]}` : "";
    add(output.name + seed + (output.cutOff.includes(number) ? ", cut off" : ""), text);
  });
  const side = gain > 0 ? "better" : gain < 0 ? "worse" : "level";
  const amount = gain ? `${fixed(Math.abs(gain))} ${system.metric} ${side}` : `the same ${system.metric}`;
  const heading = element("h4", "", element("b", side, amount), ` · segment ${number + 1}`);
  if (row[DOC] !== null) heading.append(` · document ${row[DOC]}`);
  if (data.views.length > 1) heading.append(` · ${row[DIRECTION]}`);
  return element("article", "", heading, lines);
}

function fillList(id, title, members, draw) {
  const [heading, list, more] = byId(id).children;
  const show = (count) => {
    list.append(...members.slice(list.childElementCount, list.childElementCount + count).map(draw));
    more.hidden = list.childElementCount === members.length;
  };
  heading.textContent = `${title}: ${members.length}`;
  more.onclick = () => show(MORE_CARDS);
  list.replaceChildren();
  show(FIRST_CARDS);
}

function whyNoSentences({ system, baseline }) {
  if (!data.testSets.length) return "There are too many to list here. Give two eval stages' folders to cpl eval --hyp.";
  if (system.testSet !== baseline.testSet) return "These two translate different test sets.";
  if (system.metric !== baseline.metric) return `One was scored by ${system.metric}, the other by ${baseline.metric}.`;
  return "";
}

function showSentences() {
  const choice = chosen();
  const { system, baseline, view } = choice;
  byId("found").textContent = whyNoSentences(choice);
  byId("lists").hidden = Boolean(byId("found").textContent);
  if (byId("lists").hidden) return;

  const rows = data.testSets[system.testSet];
  const fold = (text) => (text ?? "").normalize("NFC").toLowerCase();
  const query = fold(byId("search").value.trim());
  const searched = [DOC, SOURCE, REFERENCE, system.column, baseline.column];
  const gain = (n) => system.merits[n] - baseline.merits[n];
  const inView = [...rows.keys()].filter((n) => !view.direction || rows[n][DIRECTION] === view.direction);
  const differing = inView.filter((n) => rows[n][system.column] !== rows[n][baseline.column]);
  const scored = differing.filter((n) => system.merits[n] !== null && baseline.merits[n] !== null);
  const found = scored.filter((n) => !query || searched.some((column) => fold(rows[n][column]).includes(query)));
  found.sort((a, b) => Math.abs(gain(b)) - Math.abs(gain(a)));

  const unscored = differing.length - scored.length;
  byId("found").textContent =
    `The two outputs differ in ${differing.length} of ${inView.length} segments` +
    (unscored ? `, of which ${unscored} have no score` : "") +
    (query ? `; ${found.length} match the search` : "") +
    `. They are ranked by ${system.metric}, and the words that differ are marked.` +
    (system.seeds.length || baseline.seeds.length ? " Of a system's several seeds, this is the first." : "");
  const draw = (n) => card(rows, n, gain(n), choice);
  const level = found.filter((n) => !gain(n));
  fillList("gained", "Gained", found.filter((n) => gain(n) > 0), draw);
  fillList("lost", "Lost", found.filter((n) => gain(n) < 0), draw);
  fillList("level", "Other words, the same score", level, draw);
  byId("level").hidden = !level.length;
}

function show() {
  const choice = chosen();
  const found = gaps(choice.view, choice.system, choice.baseline);
  byId("answer").replaceChildren(...answer(found, choice.system, choice.baseline));
  byId("metrics").replaceChildren(...found.map((gap) => metricRow(gap, choice)));
  byId("how").hidden = !found.length;
  byId("how").firstElementChild.textContent = choice.system.resampling;
  byId("means").hidden = !(choice.system.seeds.length || choice.baseline.seeds.length);
  showChecks(choice);
  showOthers(choice);
  showSentences();
}

function choose(places) {
  for (const [id, place] of Object.entries(places)) byId(id).selectedIndex = place;
  show();
}

async function start() {
  const bytes = Uint8Array.from(atob(byId("data").textContent), (character) => character.charCodeAt(0));
  const reader = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  data = await new Response(reader).json();
  data.outputs.forEach((output, place) => (output.place = place));
  for (const id of ["system", "baseline"]) byId(id).append(...data.outputs.map((output) => new Option(output.name)));
  byId("direction").append(...data.views.map((view) => new Option(view.direction || "the mean of all directions")));
  byId("conditions").hidden = !data.outputs.some((output) => output.key);
  byId("in").hidden = data.views.length < 2;
  for (const id of ["system", "baseline", "direction"]) byId(id).addEventListener("input", show);
  byId("search").addEventListener("input", showSentences);
  choose(data.first);
  byId("waiting").hidden = true;
  byId("comparison").hidden = false;
}

start();
