"""Each member's equations in float64 NumPy, written from the papers. Only the weights come from the cell.

The steps are analytic, so a complex step gives their Jacobians to full precision with no autodiff.
"""

import numpy as np

UNITS = {
    "rnn": "g",
    "resnet": "g",
    "highway-scalar": "g",
    "highway-coupled": "fg",
    "highway": "ifg",
    "lstm-no-forget": "igo",
    "lstm": "ifgo",
    "lstm-peephole": "ifgo",
    "gru": "rfg",
}


def sigma(a):
    return 1 / (1 + np.exp(-a))


def step(member, cell, state, x):
    """The next state, as a list of its parts. The last axis holds the features."""

    def weight(parameter):
        return np.asarray(parameter[...], np.float64)

    drive = weight(cell.affine.bias) + (x @ weight(cell.affine.input_kernel) if x.shape[-1] else 0)
    recurrent = weight(cell.affine.state_kernel)
    if member == "lstm-1997":
        c, h, gates = state
        net, size = drive + np.concatenate([h, gates], -1) @ recurrent, cell.cells_per_block
        gates = sigma(net[..., : -c.shape[-1]])
        each = [np.repeat(gate, size, -1) for gate in np.split(gates, gates.shape[-1] * size // c.shape[-1], -1)]
        c = (each[1] if len(each) == 3 else 1) * c + each[0] * (4 * sigma(net[..., -c.shape[-1] :]) - 2)
        return [c, each[-1] * (2 * sigma(c) - 1), gates]

    c, h = state[0], state[-1]
    u, v = (dict(zip(UNITS[member], np.split(a, len(UNITS[member]), -1), strict=True)) for a in (drive, h @ recurrent))
    a = {unit: u[unit] + v[unit] for unit in u}
    g = np.tanh(a["g"])
    match member:
        case "rnn":
            return [g]
        case "resnet":
            return [h + g]
        case "highway-scalar":
            alpha = 1 - sigma(weight(cell.keep_logit))
            return [(1 - alpha) * h + alpha * g]
        case "highway-coupled":
            return [sigma(a["f"]) * h + (1 - sigma(a["f"])) * g]
        case "highway":
            return [sigma(a["f"]) * h + sigma(a["i"]) * g]
        case "gru":
            n = np.tanh(u["g"] + sigma(a["r"]) * (v["g"] + weight(cell.inner_bias)))
            return [sigma(a["f"]) * h + (1 - sigma(a["f"])) * n]
    p = weight(cell.peepholes) if member == "lstm-peephole" else (0, 0, 0)
    c = (sigma(a["f"] + p[1] * c) if "f" in a else 1) * c + sigma(a["i"] + p[0] * c) * g
    return [c, sigma(a["o"] + p[2] * c) * np.tanh(c)]


def run(member, cells, state, xs):
    """All T + 1 states of one sequence, with one cell for each step."""
    states = [[np.asarray(part, np.float64) for part in state]]
    for cell, x in zip(cells, xs, strict=True):
        states.append(step(member, cell, states[-1], x))
    return states


def jacobians(member, cells, states, xs):
    """∂s_T / ∂s_{T−q} of the whole state for each q, as a matrix of norm 1 and the log₁₀ of its scale."""
    ends = np.cumsum([part.size for part in states[0]])
    found = [(np.eye(ends[-1]), 0.0)]
    for cell, state, x in reversed(list(zip(cells, states[:-1], xs, strict=True))):
        nudged = np.split(np.concatenate(state) + 1e-100j * np.eye(ends[-1]), ends[:-1], -1)
        product = found[-1][0] @ (np.concatenate(step(member, cell, nudged, x), -1).imag.T * 1e100)
        found.append((product / np.linalg.norm(product), found[-1][1] + np.log10(np.linalg.norm(product))))
    return found


def block(state, part):
    ends = np.cumsum([0] + [leaf.size for leaf in state])
    index = {"c": 0, "h": min(1, len(state) - 1), "gates": 2}.get(part)
    return slice(None) if part is None else slice(ends[index], ends[index + 1])


def flow(member, cells, states, xs, of=None, wrt=None, norm="rms"):
    sizes = []
    for matrix, scale in jacobians(member, cells, states, xs):
        own = matrix[block(states[0], of), block(states[0], wrt)]
        size = np.linalg.norm(own, 2 if norm == "spectral" else "fro") / (np.sqrt(len(own)) if norm == "rms" else 1)
        sizes.append(np.log10(size) + scale if size else -np.inf)
    return np.array(sizes)
