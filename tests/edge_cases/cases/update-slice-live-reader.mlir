// A buffer updated inside a loop or a branch is still read afterwards in its old state, so the update
// cannot simply be done in place.
// rtol=0.0 atol=0.0 signed_zero=false
module @jit_f attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<21xi32>, %arg1: tensor<i32>, %arg2: tensor<i1>) -> (tensor<21xi32> {jax.result_info = "result[0]"}, tensor<21xi32> {jax.result_info = "result[1]"}, tensor<21xi32> {jax.result_info = "result[2]"}, tensor<21xi32> {jax.result_info = "result[3]"}, tensor<21xi32> {jax.result_info = "result[4]"}, tensor<21xi32> {jax.result_info = "result[5]"}, tensor<21xi32> {jax.result_info = "result[6]"}) {
    %c = stablehlo.constant dense<1> : tensor<i32>
    %0 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i32>) -> tensor<21xi32>
    %1 = stablehlo.add %arg0, %0 : tensor<21xi32>
    %2 = stablehlo.slice %1 [0:3] : (tensor<21xi32>) -> tensor<3xi32>
    %c_0 = stablehlo.constant dense<0> : tensor<i32>
    %3 = stablehlo.broadcast_in_dim %c_0, dims = [] : (tensor<i32>) -> tensor<3xi32>
    %4 = stablehlo.multiply %2, %3 : tensor<3xi32>
    %c_1 = stablehlo.constant dense<77> : tensor<i32>
    %5 = stablehlo.broadcast_in_dim %c_1, dims = [] : (tensor<i32>) -> tensor<3xi32>
    %6 = stablehlo.add %4, %5 : tensor<3xi32>
    %7 = stablehlo.dynamic_update_slice %1, %6, %arg1 : (tensor<21xi32>, tensor<3xi32>, tensor<i32>) -> tensor<21xi32>
    %8 = stablehlo.slice %1 [0:5] : (tensor<21xi32>) -> tensor<5xi32>
    %9 = stablehlo.negate %8 : tensor<5xi32>
    %10 = stablehlo.dynamic_update_slice %1, %9, %arg1 : (tensor<21xi32>, tensor<5xi32>, tensor<i32>) -> tensor<21xi32>
    %11 = stablehlo.convert %arg2 : (tensor<i1>) -> tensor<i32>
    %12 = "stablehlo.case"(%11) ({
      stablehlo.return %1 : tensor<21xi32>
    }, {
      %15 = stablehlo.slice %1 [0:2] : (tensor<21xi32>) -> tensor<2xi32>
      %c_3 = stablehlo.constant dense<9> : tensor<i32>
      %16 = stablehlo.broadcast_in_dim %c_3, dims = [] : (tensor<i32>) -> tensor<2xi32>
      %17 = stablehlo.add %15, %16 : tensor<2xi32>
      %18 = stablehlo.dynamic_update_slice %1, %17, %arg1 : (tensor<21xi32>, tensor<2xi32>, tensor<i32>) -> tensor<21xi32>
      stablehlo.return %18 : tensor<21xi32>
    }) : (tensor<i32>) -> tensor<21xi32>
    %c_2 = stablehlo.constant dense<0> : tensor<i32>
    %13:5 = stablehlo.while(%iterArg = %c_2, %iterArg_3 = %arg1, %iterArg_4 = %1, %iterArg_5 = %arg0, %iterArg_6 = %arg0) : tensor<i32>, tensor<i32>, tensor<21xi32>, tensor<21xi32>, tensor<21xi32>
    cond {
      %15 = stablehlo.compare LT, %iterArg, %iterArg_3, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      stablehlo.return %15 : tensor<i1>
    } do {
      %c_7 = stablehlo.constant dense<1> : tensor<i32>
      %15 = stablehlo.add %iterArg, %c_7 : tensor<i32>
      %c_8 = stablehlo.constant dense<1> : tensor<i32>
      %16 = stablehlo.add %iterArg, %c_8 : tensor<i32>
      %17 = stablehlo.dynamic_slice %iterArg_4, %16, sizes = [4] : (tensor<21xi32>, tensor<i32>) -> tensor<4xi32>
      %c_9 = stablehlo.constant dense<2> : tensor<i32>
      %18 = stablehlo.broadcast_in_dim %c_9, dims = [] : (tensor<i32>) -> tensor<4xi32>
      %19 = stablehlo.multiply %17, %18 : tensor<4xi32>
      %c_10 = stablehlo.constant dense<1> : tensor<i32>
      %20 = stablehlo.broadcast_in_dim %c_10, dims = [] : (tensor<i32>) -> tensor<4xi32>
      %21 = stablehlo.add %19, %20 : tensor<4xi32>
      %22 = stablehlo.dynamic_update_slice %iterArg_4, %21, %iterArg : (tensor<21xi32>, tensor<4xi32>, tensor<i32>) -> tensor<21xi32>
      %23 = stablehlo.reverse %22, dims = [0] : tensor<21xi32>
      %24 = stablehlo.add %iterArg_5, %23 : tensor<21xi32>
      %c_11 = stablehlo.constant dense<3> : tensor<i32>
      %25 = stablehlo.broadcast_in_dim %c_11, dims = [] : (tensor<i32>) -> tensor<21xi32>
      %26 = stablehlo.multiply %25, %iterArg_4 : tensor<21xi32>
      %27 = stablehlo.subtract %24, %26 : tensor<21xi32>
      stablehlo.return %15, %iterArg_3, %22, %27, %iterArg_4 : tensor<i32>, tensor<i32>, tensor<21xi32>, tensor<21xi32>, tensor<21xi32>
    }
    %14 = stablehlo.subtract %12, %1 : tensor<21xi32>
    return %13#2, %13#3, %13#4, %7, %10, %14, %1 : tensor<21xi32>, tensor<21xi32>, tensor<21xi32>, tensor<21xi32>, tensor<21xi32>, tensor<21xi32>, tensor<21xi32>
  }
}
