# Effects with intervals from grf's forests, at their defaults on one thread:
# Rscript forests.R folder prob [horizon]
# train.csv holds treatment, outcome, the event or the instrument, and covariates; test.csv, covariates.
arguments <- commandArgs(trailingOnly = TRUE)
inside <- function(name) file.path(arguments[1], name)
train <- unname(as.matrix(read.csv(inside("train.csv"), header = FALSE)))
test <- unname(as.matrix(read.csv(inside("test.csv"), header = FALSE)))
tails <- (1 + c(-1, 1) * as.numeric(arguments[2])) / 2
x <- train[, -(1:3)]
invisible(loadNamespace("grf"))
set.seed(0)

started <- Sys.time()
forest <- if (length(arguments) > 2) {
  grf::causal_survival_forest(
    x, train[, 2], train[, 1], train[, 3], horizon = as.numeric(arguments[3]), num.threads = 1
  )
} else {
  grf::instrumental_forest(x, train[, 2], train[, 1], train[, 3], num.threads = 1)
}
found <- predict(forest, test, estimate.variance = TRUE, num.threads = 1)
seconds <- as.numeric(Sys.time() - started, units = "secs")
table <- cbind(
  found$predictions, found$predictions + sqrt(found$variance.estimates) %o% qnorm(tails), seconds
)
colnames(table) <- c("estimate", "lower", "upper", "seconds")
write.csv(table, inside("effects.csv"), row.names = FALSE)
