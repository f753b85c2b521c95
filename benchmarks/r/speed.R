# Prints the seconds that a default causal forest takes, then its effects: Rscript speed.R folder threads
arguments <- commandArgs(trailingOnly = TRUE)
read <- function(name) unname(as.matrix(read.csv(file.path(arguments[1], name), header = FALSE)))
train <- read("train.csv")
test <- read("test.csv")
threads <- as.integer(arguments[2])
library(grf)
set.seed(0)

seconds <- system.time(suppressWarnings({
  forest <- causal_forest(train[, -(1:2)], train[, 2], train[, 1], num.threads = threads)
  found <- predict(forest, test, estimate.variance = TRUE, num.threads = threads)
  average_treatment_effect(forest)
  test_calibration(forest)
}))[["elapsed"]]
cat(seconds, found$predictions)
