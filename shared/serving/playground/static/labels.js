// The server's errors name options as the API does. The page shows them under its own labels.
const labels = new Map();

export const addLabel = (name, label) => labels.set(name, label);

// Names such as "language" are plain words too, so they count only where a name is expected.
const NAME = /\b[a-z]+(?:_[a-z]+)+\b|^[a-z]+\b|(?<=^Send (?:\w+ or )?)\w+|\w+(?==)/g;
const QUOTED_VALUE = /(?=, got )/; // the user's own text

export function withLabels(message) {
  const [said, ...quoted] = message.split(QUOTED_VALUE);
  return said.replace(NAME, (name) => (labels.has(name) ? `“${labels.get(name)}”` : name)) + quoted.join("");
}
