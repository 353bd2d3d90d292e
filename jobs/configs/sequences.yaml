kind: sequences
data_folder: s3://my-bucket/histories/
user_id_field: user_id
min_sequence_length: 5
sequence_length: 200
labels: next_item
