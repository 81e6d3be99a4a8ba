from django.db import transaction
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

from celery_tenancy import EnqueueRefused, current_tenant

from .models import Order
from .tasks import reship, ship


@require_POST
def place_order(request):
    if current_tenant() is None:
        return JsonResponse({"error": "Unknown API key."}, status=401)
    try:
        with transaction.atomic():
            order = Order.objects.create(account_id=current_tenant())
            ship.delay_on_commit(order.pk)
    except EnqueueRefused as refusal:
        return JsonResponse({"error": str(refusal)}, status=429)  # and there is no order
    return JsonResponse({"order": order.pk}, status=201)


@require_POST
async def repeat_order(request, order_id):
    if current_tenant() is None:
        return JsonResponse({"error": "Unknown API key."}, status=401)
    try:
        result = await reship.adelay(order_id)
    except EnqueueRefused as refusal:
        return JsonResponse({"error": str(refusal)}, status=429)
    return JsonResponse({"task": result.id}, status=202)


urlpatterns = [path("orders", place_order), path("orders/<int:order_id>/repeat", repeat_order)]
