# A random forest against a decision tree, on any table:
#   raydata sweep tune/sklearn.yaml data.path=titanic.csv data.target=Survived
name: trees
data: {kind: table, path: rows.csv, target: label}
test_size: 0.2
normalize: true
cv_folds: 3
num_trials: 20
model_search_space:
  random_forest:
    model_package: sklearn.ensemble
    model_class: RandomForestClassifier
    search_grid:
      criterion: [gini, entropy]
      max_depth: [2, 4, 6, 8, 10, 12]
      min_samples_leaf: {range: {start: 1, end: 10}}
      n_estimators: {range: {start: 50, end: 500, step: 25}}
  decision_tree:
    model_package: sklearn.tree
    model_class: DecisionTreeClassifier
    search_grid:
      criterion: [gini, entropy]
      max_depth: [2, 4, 6, 8, 10, 12]
      min_samples_leaf: {range: {start: 1, end: 10}}
target_env: staging
min_train_accuracy: 0.7
min_test_accuracy: 0.7
fail_on_accuracy_quality_gates: true
