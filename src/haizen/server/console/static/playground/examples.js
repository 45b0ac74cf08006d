// Inputs of the right shape, to edit rather than write from nothing.

const MOST_NUMBERS = 1024;
const MOST_DEPTH = 5;
const BLANKS = { string: "", text: "", number: 0, integer: 0, boolean: false };

/** Without its reference, and without the `null` of an optional type. */
export function resolved(schema, components) {
  const { $ref, anyOf, ...own } = schema;
  const others = anyOf?.filter((each) => each.type !== "null");
  const inner = $ref ? components[$ref.split("/").at(-1)] : others?.length === 1 && others[0];
  return inner ? { ...resolved(inner, components), ...own } : own;
}

export function exampleOf(given, components, depth = 0) {
  const schema = resolved(given, components);
  const inner = (each) => exampleOf(each, components, depth + 1);
  if (depth > MOST_DEPTH) return null;
  if (schema.default !== undefined || schema.enum) return schema.default ?? schema.enum?.[0] ?? null;
  if (schema.type === "array") return schema.prefixItems?.map(inner) ?? [inner(schema.items ?? {}) ?? 0];
  if (schema.type !== "object") return BLANKS[schema.type] ?? null;
  return Object.fromEntries(Object.entries(schema.properties ?? {}).map(([name, each]) => [name, inner(each)]));
}

export function exampleOfRow(columns) {
  const cells = columns.map(({ name, kind, categories }) => [name, categories[0] ?? BLANKS[kind] ?? null]);
  return columns.length && !columns[0].name ? cells.map(([, value]) => value) : Object.fromEntries(cells);
}

/** Null if they are too large to edit. */
export function exampleOfTensors(inputs) {
  const needed = inputs.filter((each) => !each.is_optional);
  const sizesOf = ({ shape }) => (shape ?? [1]).map((size) => size ?? 1);
  if (needed.some((each) => sizesOf(each).reduce((a, b) => a * b, 1) > MOST_NUMBERS)) return null;
  const filled = ([size, ...rest], blank) => (size === undefined ? blank : Array(size).fill(filled(rest, blank)));
  return Object.fromEntries(
    needed.map((each) => [each.name, filled(sizesOf(each), { object: "", bool: false }[each.dtype] ?? 0)]),
  );
}

export const shapeText = ({ name, dtype, shape }) =>
  `${name}: ${dtype === "object" ? "string" : dtype} ${shape ? `[${shape.map((size) => size ?? "?").join(", ")}]` : "of any shape"}`;
