// Everything that the kernels need from the operating system. They include no C++ standard header and call only a few
// functions of the C library, so a compiler without a C++ library can build them. build.py relies on this to use zig on
// Windows.
#pragma once

typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;
typedef __SIZE_TYPE__ size_t;

constexpr float INFINITE = __builtin_inff(), NOT_A_NUMBER = __builtin_nanf("");

// Conditional<FIRST, A, B> is A if FIRST is true and B otherwise, like std::conditional_t.
template <bool FIRST, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Conditional = typename Choice<FIRST, A, B>::Type;

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
extern "C" __declspec(dllimport) int QueryPerformanceCounter(int64_t*), QueryPerformanceFrequency(int64_t*),
    SwitchToThread();

inline double now() {
    int64_t ticks, ticks_per_second;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&ticks_per_second);
    return double(ticks) / double(ticks_per_second);
}
inline void yield() { SwitchToThread(); }
#else
#include <sched.h>
#include <time.h>
#define EXPORT extern "C" __attribute__((visibility("default")))

inline double now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return double(time.tv_sec) + 1e-9 * double(time.tv_nsec);
}
inline void yield() { sched_yield(); }
#endif
