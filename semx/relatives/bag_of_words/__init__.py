"""Naive Bayes and the chi-squared SVM."""
