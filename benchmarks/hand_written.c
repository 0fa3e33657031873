// The sweeps that an engineer would write by hand, with libm in fp64 as the reference.
// Usage: hand_written gelu|log_sum_exp PART PARTS [STRIDE]. It runs its share of the inputs.
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  double worst;
  uint64_t violations;
} Score;

static inline void judge(Score *score, double result, double exact, int precision, int least) {
  int exponent;
  frexp(exact, &exponent);
  if (exact == 0 || exponent < least) exponent = least;
  double ulps = ldexp(fabs(result - exact), precision - exponent);
  if (ulps > score->worst && isfinite(ulps)) score->worst = ulps;
  score->violations += !(ulps <= 4);
}

static uint64_t gelu(uint32_t high, Score *scores) {
  uint64_t inputs = 0;
  for (uint32_t low = 0; low < 65536; low++) {
    uint32_t bits = high << 16 | low;
    float x;
    memcpy(&x, &bits, sizeof x);
    if (!isfinite(x)) continue;
    float rewritten = x / (1 + expf(x * (x * (x * -0.0713548163f) + -1.59576912f)));
    judge(scores, rewritten, 0.5 * x * erfc(-x * M_SQRT1_2), 24, -125);
    inputs++;
  }
  return inputs;
}

static inline float half_value(uint16_t bits) {
  _Float16 value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static inline float to_half(float value) { return (_Float16)value; }

static uint64_t log_sum_exp(uint32_t high, Score *scores) {
  uint64_t inputs = 0;
  float x = half_value(high), exp_x = to_half(expf(x));
  for (uint32_t low = 0; low < 65536 && isfinite(x); low++) {
    float y = half_value(low);
    if (!isfinite(y)) continue;
    float small = x < y ? x : y, large = x < y ? y : x;
    double exact = large + log1p(exp((double)small - large));
    judge(scores, to_half(logf(to_half(exp_x + to_half(expf(y))))), exact, 11, -13);
    judge(scores + 1, to_half(large + log1pf(expf(small - large))), exact, 11, -13);
    inputs++;
  }
  return inputs;
}

int main(int count, char **arguments) {
  if (count < 4) return 2;
  int is_gelu = !strcmp(arguments[1], "gelu"), stride = count > 4 ? atoi(arguments[4]) : 1;
  Score scores[2] = {{0}};
  uint64_t inputs = 0;
  for (uint32_t high = atoi(arguments[2]) * stride; high < 65536; high += atoi(arguments[3]) * stride)
    inputs += is_gelu ? gelu(high, scores) : log_sum_exp(high, scores);
  printf("%llu %llu %llu %g %g\n", (unsigned long long)inputs, (unsigned long long)scores[0].violations,
         (unsigned long long)scores[1].violations, scores[0].worst, scores[1].worst);
}
