from .models import Account


def plan_of(account_id):
    return Account.objects.filter(pk=account_id).values_list("plan", flat=True).first()


def account_of(request):
    key = request.headers.get("X-Api-Key", "")
    return Account.objects.filter(api_key=key).values_list("pk", flat=True).first()
