package leaselock

import (
	"context"
	"errors"
	"fmt"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/leaselock/leaselock/internal/backend"
	"github.com/leaselock/leaselock/internal/hold"
)

// Guard returns a client that is right to use inside a lock. A manager's client reads from a cache, and
// taking a lock does not make that cache show what the last holder wrote.
//
//	r.Client = leaselock.Guard(mgr.GetClient(), mgr.GetAPIReader())
//
// With a context that carries no hold, or only cleanly released ones, it is c. Inside a hold, Get and List go
// to live. Once any hold in the context is lost, every call fails with [ErrLost] before it is sent, also
// through [context.WithoutCancel], and a call in flight is cancelled.
//
// Give each List its namespace and selectors in the call. A live read knows nothing of the cache's namespaces,
// selectors, transforms or indexes, nor of client.NewNamespacedClient.
//
// It is no fence: a write that was sent before the loss can still land. Claims have no context, so it knows
// nothing of them. If c or live is nil, every call fails with [ErrInvalid].
func Guard(c client.Client, live client.Reader) client.Client {
	g := &guard{Client: c, live: live}
	if isNil(c) || isNil(live) {
		g.Client, g.err = nil, failure("guard",
			invalid("a client is nil: pass a manager's GetClient() and GetAPIReader()"))
	}
	return g
}

type guard struct {
	client.Client
	live client.Reader
	err  error // set if Guard was misused; Client is then nil
}

// call runs f under the holds in ctx, and tells it whether there are any.
func (g *guard) call(ctx context.Context, f func(ctx context.Context, held bool) error) error {
	if g.err != nil {
		return g.err
	}
	if backend.IsOwnRequest(ctx) {
		return f(ctx, false)
	}
	var live []*hold.Hold
	for _, e := range hold.In(ctx) {
		switch err := e.Hold.Base().Err(); {
		case err == nil:
			live = append(live, e.Hold.Base())
		case errors.Is(err, ErrLost):
			return wrapOn("guard", e.ID.Key, err)
		}
	}
	if len(live) == 0 {
		return f(ctx, Depth(ctx) > 0) // A mock Locker's hold counts too.
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	for _, h := range live {
		defer context.AfterFunc(h.Lost(), func() { cancel(context.Cause(h.Lost())) })()
	}
	err := f(ctx, true)
	for _, h := range live {
		if lost := context.Cause(h.Lost()); err != nil && lost != nil {
			return wrapOn("guard", h.Observer.Key, fmt.Errorf("%w, with a request in flight: %w", lost, err))
		}
	}
	return err
}

func (g *guard) send(ctx context.Context, f func(context.Context) error) error {
	return g.call(ctx, func(ctx context.Context, _ bool) error { return f(ctx) })
}

func (g *guard) Get(ctx context.Context, key client.ObjectKey, obj client.Object, opts ...client.GetOption) error {
	return g.call(ctx, func(ctx context.Context, held bool) error {
		if !held {
			return g.Client.Get(ctx, key, obj, opts...)
		}
		if err := g.live.Get(ctx, key, obj, opts...); err != nil {
			return err
		}
		g.setKind(obj)
		return nil
	})
}

func (g *guard) List(ctx context.Context, list client.ObjectList, opts ...client.ListOption) error {
	return g.call(ctx, func(ctx context.Context, held bool) error {
		if !held {
			return g.Client.List(ctx, list, opts...)
		}
		if err := g.live.List(ctx, list, opts...); err != nil {
			return explainIndex(err)
		}
		return meta.EachListItem(list, func(item runtime.Object) error {
			g.setKind(item)
			return nil
		})
	})
}

// setKind fills in a typed object's kind, as a manager's cache does and a live read does not.
func (g *guard) setKind(obj runtime.Object) {
	if !backend.IsReal(g.Client) || !obj.GetObjectKind().GroupVersionKind().Empty() {
		return
	}
	if kind, err := g.Client.GroupVersionKindFor(obj); err == nil {
		obj.GetObjectKind().SetGroupVersionKind(kind)
	}
}

// explainIndex adds the fix to the error of a live List that selects by one of the cache's indexes.
func explainIndex(err error) error {
	byServer := apierrors.IsBadRequest(err) && strings.Contains(err.Error(), "field")
	byFake := strings.Contains(err.Error(), "no index with name")
	if !byServer && !byFake {
		return err
	}
	return fmt.Errorf("leaselock: guard: inside a hold List reads from the API server, "+
		"which has none of the cache's indexes: "+
		"select by label, make the field selectable in the CRD, or filter the items yourself: %w", err)
}

func (g *guard) Apply(ctx context.Context, obj runtime.ApplyConfiguration, opts ...client.ApplyOption) error {
	return g.send(ctx, func(ctx context.Context) error { return g.Client.Apply(ctx, obj, opts...) })
}

func (g *guard) Create(ctx context.Context, obj client.Object, opts ...client.CreateOption) error {
	return g.send(ctx, func(ctx context.Context) error { return g.Client.Create(ctx, obj, opts...) })
}

func (g *guard) Update(ctx context.Context, obj client.Object, opts ...client.UpdateOption) error {
	return g.send(ctx, func(ctx context.Context) error { return g.Client.Update(ctx, obj, opts...) })
}

func (g *guard) Patch(ctx context.Context, obj client.Object, patch client.Patch, opts ...client.PatchOption) error {
	return g.send(ctx, func(ctx context.Context) error { return g.Client.Patch(ctx, obj, patch, opts...) })
}

func (g *guard) Delete(ctx context.Context, obj client.Object, opts ...client.DeleteOption) error {
	return g.send(ctx, func(ctx context.Context) error { return g.Client.Delete(ctx, obj, opts...) })
}

func (g *guard) DeleteAllOf(ctx context.Context, obj client.Object, opts ...client.DeleteAllOfOption) error {
	return g.send(ctx, func(ctx context.Context) error { return g.Client.DeleteAllOf(ctx, obj, opts...) })
}

func (g *guard) Scheme() *runtime.Scheme {
	if g.err != nil {
		return runtime.NewScheme()
	}
	return g.Client.Scheme()
}

func (g *guard) RESTMapper() meta.RESTMapper {
	if g.err != nil {
		return meta.NewDefaultRESTMapper(nil)
	}
	return g.Client.RESTMapper()
}

func (g *guard) GroupVersionKindFor(obj runtime.Object) (schema.GroupVersionKind, error) {
	if g.err != nil {
		return schema.GroupVersionKind{}, g.err
	}
	return g.Client.GroupVersionKindFor(obj)
}

func (g *guard) IsObjectNamespaced(obj runtime.Object) (bool, error) {
	if g.err != nil {
		return false, g.err
	}
	return g.Client.IsObjectNamespaced(obj)
}

func (g *guard) Status() client.SubResourceWriter {
	return subGuard{guard: g, writer: func() client.SubResourceWriter { return g.Client.Status() }}
}

func (g *guard) SubResource(name string) client.SubResourceClient {
	return subGuard{guard: g, name: name, writer: func() client.SubResourceWriter { return g.Client.SubResource(name) }}
}

// subGuard guards a subresource. No cache serves those, so its reads need not be redirected.
type subGuard struct {
	guard  *guard
	name   string
	writer func() client.SubResourceWriter
}

func (s subGuard) Get(ctx context.Context, obj, sub client.Object, opts ...client.SubResourceGetOption) error {
	return s.guard.send(ctx, func(ctx context.Context) error {
		return s.guard.Client.SubResource(s.name).Get(ctx, obj, sub, opts...)
	})
}

func (s subGuard) Create(ctx context.Context, obj, sub client.Object, opts ...client.SubResourceCreateOption) error {
	return s.guard.send(ctx, func(ctx context.Context) error { return s.writer().Create(ctx, obj, sub, opts...) })
}

func (s subGuard) Update(ctx context.Context, obj client.Object, opts ...client.SubResourceUpdateOption) error {
	return s.guard.send(ctx, func(ctx context.Context) error { return s.writer().Update(ctx, obj, opts...) })
}

func (s subGuard) Patch(
	ctx context.Context, obj client.Object, patch client.Patch, opts ...client.SubResourcePatchOption,
) error {
	return s.guard.send(ctx, func(ctx context.Context) error { return s.writer().Patch(ctx, obj, patch, opts...) })
}

func (s subGuard) Apply(
	ctx context.Context, obj runtime.ApplyConfiguration, opts ...client.SubResourceApplyOption,
) error {
	return s.guard.send(ctx, func(ctx context.Context) error { return s.writer().Apply(ctx, obj, opts...) })
}
