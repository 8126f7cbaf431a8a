// Languages by name, and the choices that the model offers.
import { config } from "./dom.js";

const names = new Intl.DisplayNames("en", { type: "language" });

export const languageName = (code) => names.of(code);

// Pairs of a label and a value. The first is the model's default, for which nothing is sent.
export function languageChoices() {
  const usual = config.defaultLanguage;
  const others = config.languages.filter((code) => code !== usual).map((code) => [languageName(code), code]);
  others.sort(([a], [b]) => a.localeCompare(b));
  const expected = config.expectedLanguage;
  if (!usual && !expected) return [["Detect it", ""], ...others];
  const first = usual ? languageName(usual) : `Mostly ${languageName(expected)}`;
  return [[first, ""], ...(config.detects ? [["Detect it", "auto"]] : []), ...others];
}
