# Effects with intervals from a peer in R: Rscript peers.R method folder prob
# The folder holds train.csv (treatment, outcome, covariates) and test.csv (covariates).
arguments <- commandArgs(trailingOnly = TRUE)
inside <- function(name) file.path(arguments[2], name)
train <- as.matrix(read.csv(inside("train.csv"), header = FALSE))
treatment <- train[, 1]
outcome <- train[, 2]
x <- unname(train[, -(1:2)])
everyone <- rbind(x, unname(as.matrix(read.csv(inside("test.csv"), header = FALSE))))
tails <- (1 + c(-1, 1) * as.numeric(arguments[3])) / 2
set.seed(0)

causal_forest <- function() {
  forest <- grf::causal_forest(x, outcome, treatment, num.threads = 1)
  found <- predict(forest, everyone, estimate.variance = TRUE, num.threads = 1)
  cbind(found$predictions, found$predictions + sqrt(found$variance.estimates) %o% qnorm(tails))
}

bart <- function() {
  chances <- dbarts::bart(x, treatment, everyone, ntree = 50, verbose = FALSE)$yhat.test
  adjusted <- cbind(everyone, colMeans(pnorm(chances)))
  draws <- dbarts::bart(
    cbind(adjusted[seq_along(outcome), ], treatment), outcome,
    unname(rbind(cbind(adjusted, 1), cbind(adjusted, 0))),
    nskip = 500, keeptrainfits = TRUE, verbose = FALSE
  )$yhat.test
  if (all(outcome %in% 0:1)) draws <- pnorm(draws)
  treated <- seq_len(nrow(everyone))
  effects <- draws[, treated] - draws[, -treated]
  cbind(colMeans(effects), t(apply(effects, 2, quantile, tails)))
}

found <- match.fun(arguments[1])()
colnames(found) <- c("estimate", "lower", "upper")
write.csv(found, inside("effects.csv"), row.names = FALSE)
