// Linear layers, with weights laid out [out][in] as in PyTorch.
#pragma once
#include "bf16_products.h"
#include "paired_products.h"
#include "products.h"

template <int IN, int OUT, bool BIAS = true> struct Linear {
    float weight[OUT][IN];
    float bias[BIAS ? OUT : 0];
};

// Whether a product of T tokens is in bf16. It must be if either of its views is.
template <int T, int IN, int OUT, class A, class B>
constexpr bool IN_BF16 = gains_from_bf16(T, IN, OUT) || FEATURES_IN<A> == 2 || FEATURES_IN<B> == 2;

// The next three functions act on outputs [FIRST, FIRST + COUNT) of a layer, or on all of them by default. Feature 0 of
// y and dy is output FIRST.
template <Epilogue EPILOGUE, int T, int FIRST = 0, int COUNT = 0, int IN, int OUT, bool BIAS, class X, class Y>
INLINE void linear(const Linear<IN, OUT, BIAS>& layer, X x, Y y) {
    constexpr int USED = COUNT ? COUNT : OUT;
    const float *weight = layer.weight[FIRST], *bias = BIAS ? layer.bias + FIRST : nullptr;
    if constexpr (PACK == 2) paired_product<EPILOGUE, T, IN, USED, BIAS>(weight, bias, x, y);
    else if constexpr (IN_BF16<T, IN, USED, X, Y>)
        bf16_product<EPILOGUE, T, IN, USED, false, BIAS>(weight, bias, x, y);
    else product<EPILOGUE, T, IN, USED, IN, 1, BIAS>(weight, bias, x, y);
}

template <Epilogue EPILOGUE, int T, int FIRST = 0, int COUNT = 0, int IN, int OUT, bool BIAS, class DY, class DX>
INLINE void linear_input_grad(const Linear<IN, OUT, BIAS>& layer, DY dy, DX dx) {
    constexpr int USED = COUNT ? COUNT : OUT;
    const float* weight = layer.weight[FIRST];
    if constexpr (PACK == 2) paired_transposed_product<EPILOGUE, T, USED, IN>(weight, dy, dx);
    else if constexpr (IN_BF16<T, IN, USED, DY, DX>)
        bf16_product<EPILOGUE, T, USED, IN, true, false>(weight, nullptr, dy, dx);
    else product<EPILOGUE, T, USED, IN, 1, IN, false>(weight, nullptr, dy, dx);
}

template <int T, int FIRST = 0, int COUNT = 0, int IN, int OUT, bool BIAS, class DY, class X>
INLINE void linear_weight_grad(Linear<IN, OUT, BIAS>& grad, DY dy, X x) {
    constexpr int USED = COUNT ? COUNT : OUT;
    float *weight = grad.weight[FIRST], *bias = BIAS ? grad.bias + FIRST : nullptr;
    if constexpr (PACK == 2) add_paired_weight_grad<T, IN, USED, BIAS>(weight, bias, dy, x);
    else if constexpr (IN_BF16<T, IN, USED, DY, X>) add_bf16_weight_grad<T, IN, USED, BIAS>(weight, bias, dy, x);
    else add_weight_grad<T, IN, USED, BIAS>(weight, bias, dy, x);
}
