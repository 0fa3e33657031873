// Threads are fibers that run in turn from one barrier to the next, the last thread first, so a
// missing barrier shows as a wrong result.
#undef _FORTIFY_SOURCE  // it forbids jumps between stacks
#include "shim.h"

#include <fenv.h>
#include <setjmp.h>
#include <ucontext.h>

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {
constexpr int most_threads = 256;
struct Fiber {
    jmp_buf resume;
    bool finished;
    char stack[1 << 19];
} fibers[most_threads];
int fibers_started = 0;
jmp_buf scheduler;
void (*running)(long long*);
long long* running_arguments;

void serve() {
    for (;;) {
        __syncthreads();
        running(running_arguments);
        fibers[threadIdx.x].finished = true;
    }
}

void start(Fiber& fiber) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = fiber.stack;
    context.uc_stack.ss_size = sizeof fiber.stack;
    makecontext(&context, serve, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

void resume(Fiber& fiber) {
    if (!_setjmp(scheduler)) _longjmp(fiber.resume, 1);
}

float directed_fma(float a, float b, float c, int direction) {
    fesetround(direction);
    volatile float operand = a;
    volatile float result = fmaf(operand, b, c);
    fesetround(FE_TONEAREST);
    return result;
}

// The x in [0, 28] where a rising function reaches a value, by bisection on the bits.
template <class Rising> double solve(Rising rising, long double value) {
    long long low = 0, high = __double_as_longlong(28);
    while (low < high) {
        const long long middle = low + (high - low) / 2;
        if (rising(__longlong_as_double(middle)) < value) low = middle + 1;
        else high = middle;
    }
    return __longlong_as_double(low);
}
}  // namespace

void __syncthreads() {
    if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

void run_grid(void (*thread)(long long*), long long* arguments, int blocks, int threads) {
    running = thread, running_arguments = arguments, gridDim.x = blocks, blockDim.x = threads;
    while (fibers_started < threads) start(fibers[threadIdx.x = fibers_started++]);
    for (int block = 0; block < blocks; ++block) {
        blockIdx.x = block;
        for (int at = 0; at < threads; ++at) fibers[at].finished = false;
        for (bool waiting = true; waiting;) {
            waiting = false;
            for (int at = threads - 1; at >= 0; --at) {
                if (!fibers[at].finished) resume(fibers[threadIdx.x = at]);
                waiting |= !fibers[at].finished;
            }
        }
    }
}

float __fmaf_rd(float a, float b, float c) { return directed_fma(a, b, c, FE_DOWNWARD); }
float __fmaf_ru(float a, float b, float c) { return directed_fma(a, b, c, FE_UPWARD); }

double erfcinv(double a) {
    if (!(a > 0 && a < 2)) return a == 0 ? INFINITY : a == 2 ? -INFINITY : NAN;
    if (a > 1) return -erfcinv(2 - a);
    return a >= 0.5 ? erfinv(1 - a) : solve([](double x) { return -erfcl(x); }, -a);
}

double erfinv(double a) {
    return copysign(fabs(a) <= 0.5 ? solve(erfl, fabs(a)) : erfcinv(1 - fabs(a)), a);
}

unsigned encode(double value, int bits, int precision) {
    const int least = 2 - (1 << (bits - precision - 1));
    const unsigned sign = (value < 0 || signbit(value)) << (bits - 1), nan = (1 << (bits - 1)) - 1;
    const unsigned beyond = bits - precision == 4 ? nan : nan >> (precision - 1) << (precision - 1);
    if (!isfinite(value)) return isnan(value) ? nan : sign | beyond;
    const int exponent = fabs(value) < ldexp(1.0, least) ? least : ilogb(value);
    const unsigned steps = rint(ldexp(fabs(value), precision - 1 - exponent));
    const unsigned code = ((exponent - least) << (precision - 1)) + steps;
    return sign | (code < beyond ? code : beyond);
}

float decode(unsigned code, int bits, int precision) {
    const int least = 2 - (1 << (bits - precision - 1));
    const unsigned nan = (1 << (bits - 1)) - 1, size = code & nan, field = size >> (precision - 1);
    const unsigned fraction = size - (field << (precision - 1));
    float value = field ? ldexpf(fraction + (1 << (precision - 1)), least + (int)field - precision)
                        : ldexpf(fraction, least + 1 - precision);
    if (size == nan) value = NAN;
    else if (bits - precision != 4 && field == nan >> (precision - 1)) value = fraction ? NAN : INFINITY;
    return code > nan ? -value : value;
}
