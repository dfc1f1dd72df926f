// Two texts, with the words marked in which they differ. Users' text enters the page as text nodes only.
"use strict";
const MOST_DIFF_CELLS = 4e6;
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
