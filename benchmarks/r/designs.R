# One of grf's designs as a CSV file: Rscript designs.R design effect_sd rows seed file
arguments <- commandArgs(trailingOnly = TRUE)
set.seed(as.integer(arguments[4]))
drawn <- grf::generate_causal_data(
  as.integer(arguments[3]), 10, sigma.tau = as.numeric(arguments[2]), dgp = arguments[1]
)
table <- data.frame(x = drawn$X, treatment = drawn$W, outcome = drawn$Y, effect = drawn$tau)
write.csv(table, arguments[5], row.names = FALSE)
