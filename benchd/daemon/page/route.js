// The address after the #, which holds all that a shared link needs.
//
//   #/?filter=team%3Dsearch&by=group&since=7d     all probes
//   #/probe/TARGET/PROBE?since=24h                one probe; `since` and `until` as in /api/history

export function currentRoute() {
  const [path, ...query] = location.hash.slice(1).split("?");
  const parameters = Object.fromEntries(new URLSearchParams(query.join("?")));
  const [, view, ...names] = path.split("/");
  if (view !== "probe" || names.length < 2) return { parameters };
  // A chat program may have decoded the slash in the name of a discovered target.
  const probe = decode(names.pop());
  return { target: decode(names.join("/")), probe, parameters };
}

export function address({ target, probe }, parameters = {}) {
  const path = probe ? `#/probe/${encodeURIComponent(target)}/${encodeURIComponent(probe)}` : "#/";
  const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
  return query ? `${path}?${query}` : path;
}

export const addressWith = (route, changes) => address(route, { ...route.parameters, ...changes });

// A probe's view of a past period, with some time on both sides of it.
export function addressAround(probe, start, end) {
  const margin = Math.max(end - start, 1200) / 2;
  return address(probe, { since: Math.floor(start - margin), until: Math.ceil(end + margin) });
}

function decode(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}
