// The interactive picture of a circuit. Python lays it out, and users' text only ever becomes text nodes.
function showCircuit(id, circuit) {
  const root = document.getElementById(id);
  const {boxHeight, header, margin, port: portRadius} = circuit.lengths;
  const wires = circuit.wires.map(([writer, reader, port, role], rank) => ({
    writer, reader, port, rank, role: circuit.roles[role], effect: circuit.effects[rank],
  }));

  function filled(element, attributes, children) {
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.append(...children);
    return element;
  }
  const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
  const svg = (tag, attributes, ...children) =>
    filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
  const row = (left, right) => html("div", {class: "row"}, html("span", {}, left), html("span", {}, right));
  const note = text => html("p", {class: "soft"}, text);
  const key = (name, colour, kind = "") =>
    html("span", {class: "key"}, html("i", {class: kind, style: `background: ${colour}`}), name);
  const readerOf = wire => wire.reader + (wire.port && `<${wire.port}>`);

  const start = circuit.stops.findIndex(stop => stop.size === circuit.size);
  const slider = html("input", {type: "range", max: circuit.stops.length - 1, value: start, "aria-label": "Edges"});
  const picture = html("div", {class: "picture"});
  const readout = html("div", {class: "readout"});
  const details = html("div", {class: "details"});
  let drawing, drawnWires, drawnNodes;
  let chosen = null;

  // The picture

  function drawWire([rank, [from, ...rest], width, colour, opacity]) {
    const wire = wires[rank];
    const label = `${wire.writer}->${readerOf(wire)} at ${wire.role}\nrank ${rank + 1}, effect ${wire.effect}`;
    const style = {stroke: colour, "stroke-width": width, "stroke-opacity": opacity};
    const element = svg("path", {class: "wire", d: `M${from}C${rest}`, ...style}, svg("title", {}, label));
    const drawn = {...wire, colour, element};
    // A chosen node stays lit while the pointer crosses other wires.
    onHover(element, () => chosen || light([drawn]));
    return drawn;
  }

  function drawNode([name, label, x, y, width, fill, ports]) {
    const element = svg(
      "g", {class: "node", "data-node": name, tabindex: 0, role: "button"},
      svg("title", {}, [name, ...(circuit.kinds[name] ?? [])].join(", ")),
      svg("rect", {x: x - width / 2, y: y - boxHeight / 2, width, height: boxHeight, rx: 4, fill}),
      svg("text", {x, y}, label),
      ...ports.flatMap(([port, cx, cy]) => [
        svg("circle", {cx, cy, r: portRadius, fill: "#fff"}),
        svg("text", {class: "port", x: cx, y: cy - (port === "k" ? 0 : 1)}, port),
      ]),
    );
    onHover(element, () => light(wiresOf(name)));
    element.onclick = event => {
      event.stopPropagation();
      choose(name === chosen ? null : name);
    };
    element.onkeydown = event => event.key === "Enter" && element.onclick(event);
    return {name, element};
  }

  function drawScene(scene) {
    drawnWires = scene.lines.map(drawWire);
    drawnNodes = scene.nodes.map(drawNode);
    drawing = svg(
      "svg", {viewBox: `0 0 ${scene.width} ${scene.height}`},
      ...scene.columns.flatMap(([role, left, right], number) => [
        svg("rect", {x: left, width: right - left, height: scene.height, fill: number % 2 ? "#fff" : "#f4f4f4"}),
        svg("text", {class: "role", x: (left + right) / 2, y: header / 2}, role),
      ]),
      ...[["layer", header / 2], ...scene.layers].map(([layer, y]) =>
        svg("text", {class: "soft", x: margin / 2, y}, layer)),
      ...[...drawnWires, ...drawnNodes].map(drawn => drawn.element),
    );
    drawing.onclick = () => choose(null);
    picture.replaceChildren(
      drawing,
      html("p", {}, ...scene.line_keys.map(pair => key(...pair)), ...scene.fill_keys.map(pair => key(...pair, "fill"))),
      note(`${scene.caption} An edge starts at the tokens that carry most of it, so a node can stand in several
        columns. Keys and values are drawn to the column where their head matters most.`),
    );
  }

  // Highlights

  const wiresOf = node => drawnWires.filter(wire => wire.writer === node || wire.reader === node);

  function light(lit) {
    const ranks = new Set(lit.map(wire => wire.rank));
    const names = new Set(lit.flatMap(wire => [wire.writer, wire.reader]));
    drawing.classList.toggle("focused", lit.length > 0);
    for (const {rank, element} of drawnWires) element.classList.toggle("lit", ranks.has(rank));
    for (const {name, element} of drawnNodes) {
      element.classList.toggle("lit", names.has(name));
      element.classList.toggle("chosen", name === chosen);
    }
  }

  function onHover(element, enter) {
    element.onmouseenter = enter;
    element.onmouseleave = () => light(wiresOf(chosen));
  }

  // The panel

  function chart({title, lines}, size) {
    if (!lines.length) return note(`No ${title}: the intact model and the empty circuit do not clearly differ.`);
    const [left, right, top, bottom] = [38, 282, 20, 118];
    const points = lines.flatMap(line => line.points);
    const most = Math.max(10, ...points.map(point => point.size));
    const least = Math.min(most / 10, ...points.map(point => point.size));
    const lowest = Math.min(0, ...points.map(point => point.low ?? point.mean));
    const highest = Math.max(...points.map(point => point.high ?? point.mean), lowest + 1e-12);
    const x = edges => left + (right - left) * Math.log(edges / least) / Math.log(most / least);
    const y = value => bottom - (bottom - top) * (value - lowest) / (highest - lowest);
    const trace = (line, end) => line.points.map(point => `${x(point.size)},${y(point[end] ?? point.mean)}`);
    const decade = 10 ** Math.floor(Math.log10((highest - lowest) / 4));
    const step = decade * [1, 2, 5, 10].find(times => (highest - lowest) / (times * decade) <= 4.001);
    const levels = [0, 1, 2, 3, 4].map(n => step * (Math.ceil(lowest / step) + n)).filter(at => at <= highest);
    const decades = [1, 10, 100, 1e3, 1e4, 1e5, 1e6].filter(edges => least <= edges && edges <= most);
    return svg(
      "svg", {class: "chart", viewBox: "0 0 290 138"},
      svg("text", {x: (left + right) / 2, y: 10}, `${title} against edges`),
      ...levels.flatMap(level => [
        svg("path", {d: `M${left},${y(level)}H${right}`, stroke: "#e4e4e4"}),
        svg("text", {class: "soft", x: left / 2, y: y(level)}, Number(level.toPrecision(2))),
      ]),
      ...decades.map(edges => svg("text", {class: "soft", x: x(edges), y: bottom + 11}, edges.toLocaleString("en"))),
      ...lines.flatMap(line => [
        svg("polygon", {points: [...trace(line, "low"), ...trace(line, "high").reverse()], fill: line.colour, opacity: 0.18}),
        svg("polyline", {points: trace(line, "mean"), fill: "none", stroke: line.colour, "stroke-width": 1.5}),
      ]),
      svg("path", {d: `M${x(size)},${top}V${bottom}`, stroke: "#222", "stroke-dasharray": "2 2"}),
    );
  }

  function edgeList(title, listed, describe) {
    const rows = listed.reverse().map(wire => {
      const element = row(describe(wire), wire.effect);
      element.style.borderLeftColor = wire.colour;
      onHover(element, () => light([wire]));
      return element;
    });
    if (!rows.length) return [];
    return [html("h4", {}, row(`${title} (${rows.length})`, "effect")), html("div", {class: "edges"}, ...rows)];
  }

  // The prompt, shaded by the attention from the token that was last pointed at.
  function shadedTokens(attention, limit) {
    const spans = circuit.tokens.map(token => html("span", {class: "token"}, token));
    const shadeFrom = query => spans.forEach((span, position) => {
      const weight = attention[query][position];
      const colour = weight < 0 ? attentionColours.negativeColor : attentionColours.positiveColor;
      const opacity = Math.round(140 * Math.abs(weight) / limit).toString(16).padStart(2, "0");
      span.style.background = colour + opacity;
      span.classList.toggle("query", position === query);
    });
    spans.forEach((span, query) => span.onmouseenter = () => shadeFrom(query));
    shadeFrom(spans.length - 1);
    return html("p", {class: "prompt"}, ...spans);
  }

  function showAttention(head) {
    const pattern = circuit.patterns[head];
    if (!pattern) return details.append(note("This page does not hold this head's attention."));
    const levels = Int8Array.from(atob(pattern.bytes), letter => letter.charCodeAt(0));
    const weights = Array.from(levels, level => Number((level * pattern.unit).toPrecision(2)));
    const count = circuit.tokens.length;
    const attention = circuit.tokens.map((_, query) => weights.slice(query * count, (query + 1) * count));
    details.append(
      html("h4", {}, "Attention on one prompt"),
      shadedTokens(attention, pattern.limit),
      html("div", {class: "attention", id: `${id}-attention`}),
      note(`In the intact model. Point at a token to see where it looks. Weights are rounded, full green is
        ${Number(pattern.limit.toPrecision(2))}, and purple is negative.`),
    );
    CircuitsVis.render(`${id}-attention`, CircuitsVis.AttentionPattern, {
      attention, tokens: circuit.tokens, minValue: -pattern.limit, maxValue: pattern.limit,
      maskUpperTri: pattern.isCausal, ...attentionColours,
    });
  }

  function showNode(name) {
    const close = html("button", {}, "Back to the curves");
    close.onclick = () => choose(null);
    const kinds = circuit.kinds[name];
    const promoted = (circuit.promoted[name] ?? []).map(token => html("span", {class: "token"}, token));
    const incoming = drawnWires.filter(wire => wire.reader === name);
    const outgoing = drawnWires.filter(wire => wire.writer === name);
    details.replaceChildren(
      html("h3", {}, name, close),
      kinds ? html("p", {}, `Kind: ${kinds.join(", ") || "none of those tested"}`) : "",
      promoted.length ? html("p", {}, "Promotes: ", ...promoted) : "",
      ...edgeList("Reads", incoming, wire => `${wire.port && wire.port + ": "}${wire.writer} at ${wire.role}`),
      ...edgeList("Writes to", outgoing, wire => `${readerOf(wire)} at ${wire.role}`),
    );
    if (name.includes(".h")) showAttention(name);
  }

  function choose(name) {
    chosen = wiresOf(name).length ? name : null;
    light(wiresOf(chosen));
    if (chosen) return showNode(chosen);
    details.replaceChildren(
      ...circuit.charts.map(curves => chart(curves, circuit.stops[slider.value].size)),
      html("p", {}, ...circuit.charts[0].lines.map(line => key(line.name, line.colour))),
      note("Point at a node or an edge to follow it. Click a node for its edges and its attention."),
    );
  }

  function showSize() {
    const stop = circuit.stops[slider.value];
    const remark = stop.size === circuit.size ? "" : ` (effects are those in the circuit of ${circuit.size})`;
    readout.replaceChildren(
      html("p", {}, html("strong", {}, `${stop.size.toLocaleString("en")} edge${stop.size > 1 ? "s" : ""}`), remark),
      ...stop.readout.map(([name, text]) => row(name, text)),
    );
    drawScene(stop.scene);
    choose(chosen);
  }

  slider.oninput = showSize;
  root.classList.add("live");
  root.replaceChildren(picture, html("div", {class: "panel"}, slider, readout, details));
  showSize();
}
