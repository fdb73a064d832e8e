# loss=custom loss._target_=my_module.MyLoss +loss.my_option=1
_target_: null
