kind: items
data_folder: s3://my-bucket/items/
item_id_field: id
