// All that the kernels take from outside the language. They include no C++ header, and call only a few functions of
// the C library. So a bare compiler can build them, which is how build.py uses zig on Windows.
#pragma once

typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;
typedef __SIZE_TYPE__ size_t;

constexpr float INFINITE = __builtin_inff(), NOT_A_NUMBER = __builtin_nanf("");

template <bool FIRST, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Either = typename Choice<FIRST, A, B>::Type;

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
extern "C" __declspec(dllimport) int QueryPerformanceCounter(int64_t*), QueryPerformanceFrequency(int64_t*), SwitchToThread();

inline double now() {
    int64_t ticks, ticks_a_second;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&ticks_a_second);
    return double(ticks) / double(ticks_a_second);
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
