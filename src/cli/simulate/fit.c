/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Weighted least squares without negative prices. With five terms, it is simplest to solve for
 * every subset of them, and to keep the best solution that has no negative price.
 *
 * The first round weighs each step by its own time, so that a few very slow steps hardly count.
 * That round comes out low. Later rounds weigh by the predicted time, which makes the predictions
 * add up to the true total. A queue depends on that total more than on any one step.
 */
#include "src/cli/simulate/fit.h"

#include <math.h>
#include <stdbool.h>

enum {
    N = N_COST_TERMS,
    N_ROUNDS = 5
};

/* The normal equations: matrix * prices = right. */
struct equations {
    double matrix[N][N];
    double right[N];
};

static void add_step(struct equations *sums, const struct recorded_step *step, double weight)
{
    double terms[N];

    step_terms(step, terms);
    for (int i = 0; i < N; i++) {
        sums->right[i] += weight * terms[i] * step->seconds;
        for (int j = 0; j < N; j++)
            sums->matrix[i][j] += weight * terms[i] * terms[j];
    }
}

/*
 * Solve for the terms in `subset` by Gauss-Jordan elimination. False if a price is negative, or if
 * the steps cannot tell one of the terms from the others.
 */
static bool solve(const struct equations *sums, unsigned subset, struct step_cost *cost)
{
    struct equations rest = *sums;

    for (int i = 0; i < N; i++) {
        if (!(subset >> i & 1))
            continue;
        if (rest.matrix[i][i] <= 1e-9 * sums->matrix[i][i])
            return false;
        for (int row = 0; row < N; row++) {
            double factor = row == i ? 0 : rest.matrix[row][i] / rest.matrix[i][i];

            rest.right[row] -= factor * rest.right[i];
            for (int j = 0; j < N; j++)
                rest.matrix[row][j] -= factor * rest.matrix[i][j];
        }
    }
    for (int i = 0; i < N; i++) {
        cost->seconds[i] = subset >> i & 1 ? rest.right[i] / rest.matrix[i][i] : 0;
        if (cost->seconds[i] < 0)
            return false;
    }
    return true;
}

/* The squared error falls by prices * right. A further term must gain more than rounding does. */
static struct step_cost best_solution(const struct equations *sums)
{
    struct step_cost best = {0};
    double best_gain = 0;

    for (unsigned subset = 1; subset < 1U << N; subset++) {
        struct step_cost cost;
        double gain = 0;

        if (!solve(sums, subset, &cost))
            continue;
        for (int i = 0; i < N; i++)
            gain += cost.seconds[i] * sums->right[i];
        if (gain > best_gain * (1 + 1e-9)) {
            best = cost;
            best_gain = gain;
        }
    }
    return best;
}

static bool has_work(const struct recorded_step *step)
{
    return step->n_tokens && step->seconds > 0;
}

/* Refit to the steps that take at most `factor` times what fit->cost says, and count its errors. */
static struct step_cost refit(const struct recorded_step *steps, uint64_t n_steps, double factor,
                              struct fit *fit)
{
    struct equations sums = {0};
    double total_s = 0;
    double error_s = 0;

    fit->n_steps = fit->n_outliers = 0;
    for (const struct recorded_step *step = steps; step < steps + n_steps; step++) {
        double predicted_s = step_seconds(&fit->cost, step);

        if (!has_work(step))
            continue;
        if (step->seconds > factor * predicted_s) {
            fit->n_outliers++;
            continue;
        }
        add_step(&sums, step, 1 / predicted_s);
        fit->n_steps++;
        total_s += step->seconds;
        error_s += fabs(step->seconds - predicted_s);
    }
    fit->error = fit->n_steps ? error_s / total_s : 0;
    return best_solution(&sums);
}

struct fit fit_step_cost(const struct recorded_step *steps, uint64_t n_steps)
{
    struct equations sums = {0};
    struct fit fit = {0};

    for (const struct recorded_step *step = steps; step < steps + n_steps; step++)
        if (has_work(step))
            add_step(&sums, step, 1 / (step->seconds * step->seconds));

    /* Outliers are rare. If over 2% of the steps are that slow, they are the engine's own way. */
    const struct step_cost first = best_solution(&sums);
    for (int exponent = 1; exponent <= 9; exponent++) {
        struct step_cost next = first;

        for (int round = 0; round < N_ROUNDS; round++) {
            fit.cost = next;
            next = refit(steps, n_steps, pow(10, exponent), &fit);
        }
        if (fit.n_outliers <= 1 + fit.n_steps / 50)
            break;
    }
    return fit;
}
