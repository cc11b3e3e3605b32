"""From the user's paths to drafts, whatever the format. The formats themselves are in `data/formats`.

Finding the files:
    layout       the entry point: from `data.root` and the explicit paths to a format, and a reader for each split
    format       what a format declares, and what it is given to search
    archive      a zip file becomes a folder
    tree         the listing of a folder
    split_names  what a name such as `valid` or `instances_train2017` says
    file_index   from a name in an annotation to the file that it means

Reading them:
    parsing      JSON, XML, YAML and text, within limits
    draft        what every reader returns
    join         several annotation files as one split
    classes, masks, federated: the steps from a draft to a split
"""
