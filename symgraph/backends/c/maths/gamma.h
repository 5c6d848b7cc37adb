/* Fast paths for the logarithm of the gamma function and its derivatives, at positive arguments. */

/* From 4 on this is Stirling's formula. Below, both zeros are factors, which keeps the digits near them. Below 1/2,
 * gamma(x) = gamma(x + 1) / x. The ranges share one division and one logarithm. */
SG_INLINE $t sg_fast_gammaln$f($t x) {
    $t shift = x < 0.5f ? ($t)1 : 0, above = x + (shift - 1.5f), below = x + (shift + 1.5f);
    $t v = (x < 4 ? above : 1) / (x < 4 ? below : x), logarithm = sg_log_minus$f(x, x < 4 ? ($t)0 : 1);
    $t zeros = (x + (shift - 1)) * (x + (shift - 2));
    $t near = $fma(zeros, sg_gammaln_fit$f(x < 4 ? v : 0), x < 0.5f ? -logarithm : 0);
    $t far = $fma(x - 0.5f, logarithm, $fma(v, sg_stirling_fit$f(v * v), ($t)0.4189385332046727));
    return sg_if_positive_normal$f(x, x < 4 ? near : far);
}

/* Below 4, the zero and the pole are factors. The zero is given in two parts, to twice the precision. */
SG_INLINE $t sg_fast_psi$f($t x) {
    $t distance = x - ($t)1.4616321449683622 - $either(1.243815e-08f, 9.549995429965697e-17);
    $t v = (x < 4 ? x - 1.25f : 1) / (x < 4 ? x + 3.25f : x), near = distance / x * sg_psi_fit$f(v);
    $t far = $fma(v, $fma(v, sg_psi_tail_fit$f(v * v), -0.5f), sg_log_minus$f(x, 0));
    return sg_if_positive_normal$f(x, x < 4 ? near : far);
}

/* Two steps of the recurrence, and a fit in 1 / (x + 2). */
SG_INLINE $t sg_fast_tri_gamma$f($t x) {
    $t u = 1 / (x + 2), rest = $fma(u, sg_tri_gamma_fit$f(u - 0.25f), 1 / $fma(x, x + 2, 1));
    return sg_if_positive_normal$f(x, 1 / x / x + rest);
}
