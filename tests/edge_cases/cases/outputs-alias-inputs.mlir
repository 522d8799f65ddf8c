// Results that are an argument, a no-op of one, a constant or another result must all be filled in without
// altering the argument or sharing memory.
// rtol=0.0 atol=0.0 signed_zero=false
module {
  func.func public @main(%x: tensor<4x6xf32>, %unused: tensor<24xf32>, %u: tensor<2x2xf32>, %i: tensor<i32>) -> (tensor<4x6xf32>, tensor<4x6xf32>, tensor<4x6xf32>, tensor<24xf32>, tensor<4x6xf32>, tensor<4x6xf32>, tensor<24xf32>, tensor<4x6xf32>, tensor<4x6xf32>, tensor<4x6xf32>) {
    %one = stablehlo.constant dense<1.0> : tensor<4x6xf32>
    %same = stablehlo.multiply %x, %one : tensor<4x6xf32>
    %flat = stablehlo.reshape %x : (tensor<4x6xf32>) -> tensor<24xf32>
    %sum = stablehlo.add %x, %x : tensor<4x6xf32>
    %view = stablehlo.reshape %sum : (tensor<4x6xf32>) -> tensor<24xf32>
    %put = stablehlo.dynamic_update_slice %same, %u, %i, %i : (tensor<4x6xf32>, tensor<2x2xf32>, tensor<i32>, tensor<i32>) -> tensor<4x6xf32>
    %put1 = stablehlo.dynamic_update_slice %one, %u, %i, %i : (tensor<4x6xf32>, tensor<2x2xf32>, tensor<i32>, tensor<i32>) -> tensor<4x6xf32>
    return %x, %x, %same, %flat, %sum, %sum, %view, %put, %one, %put1 : tensor<4x6xf32>, tensor<4x6xf32>, tensor<4x6xf32>, tensor<24xf32>, tensor<4x6xf32>, tensor<4x6xf32>, tensor<24xf32>, tensor<4x6xf32>, tensor<4x6xf32>, tensor<4x6xf32>
  }
}
