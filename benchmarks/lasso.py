"""A lasso error curve over 1,280 sparse prompts, against a scikit-learn loop.

python benchmarks/lasso.py [--dim 20] [--shots 40] [--alpha 0.01]
"""

import argparse
import time
import warnings

import numpy as np
from measuring import machine
from sklearn.linear_model import Lasso, LassoLars

import interp_icl as icl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--dim", type=int, default=20)
parser.add_argument("--shots", type=int, default=40)
parser.add_argument("--alpha", type=float, default=0.01)
args = parser.parse_args()
examples = icl.RegressionTask("sparse", dim=args.dim).sample(1280, args.shots + 1)
xs, ys, counts = examples.xs.double(), examples.ys.double(), range(1, args.shots + 1)


def looped(prompts: int, solver: type = Lasso) -> np.ndarray:
    model, x, y = solver(args.alpha, fit_intercept=False), xs.numpy(), ys.numpy()
    return np.array([[model.fit(x[p, :k], y[p, :k]).coef_ @ x[p, k] for p in range(prompts)] for k in counts])


warnings.simplefilter("ignore")  # the default tolerance is not always reached
lasso, start = icl.learner("lasso", args.alpha), time.perf_counter()
ours = np.array([lasso.predict(xs[:, :k], ys[:, :k], xs[:, k : k + 1])[0, :, 0].numpy() for k in counts])
middle = time.perf_counter()
looped(1280)
took, baseline = middle - start, time.perf_counter() - middle
difference = np.abs(ours[:, :64] - looped(64, LassoLars)).max()  # coordinate descent stalls with few examples
print(
    f"{machine()}\n{took:.2f} s against {baseline:.1f} s at scikit-learn's defaults: {baseline / took:.0f}x"
)
print(f"Largest difference from the exact LassoLars, on 64 prompts: {difference:.0e}")
