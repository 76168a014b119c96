package rest

import (
	"github.com/reel/reel/broker/internal/catalog"
	"github.com/reel/reel/broker/internal/pulsar/registry"
)

func (s *server) routeSchemas() {
	const schema = "/admin/v2/schemas/{tenant}/{namespace}/{topic}/schema"
	see := onTopic("persistent", catalog.OpGetSchema)
	s.route("GET "+schema, see, func(r *request) error { return r.schema(registry.LatestVersion) })
	s.route("GET "+schema+"/{version}", see, func(r *request) error {
		version, err := r.number("version")
		if err != nil {
			return err
		}
		return r.schema(version)
	})
	s.route("POST "+schema, onTopic("persistent", catalog.OpAddSchema), (*request).addSchema)
	s.route("DELETE "+schema, onTopic("persistent", catalog.OpDeleteSchemas), (*request).deleteSchemas)
}

type schemaVersion struct {
	Version int64 `json:"version"`
}

func (r *request) schema(version int64) error {
	s, err := r.registry.Schema(r.ctx, r.address.Topic, version)
	if err != nil {
		return err
	}
	return r.reply(struct {
		schemaVersion
		Type       string            `json:"type"`
		Data       string            `json:"data"`
		Properties map[string]string `json:"properties"`
	}{schemaVersion{s.Version}, s.Type, string(s.Data), s.Properties})
}

func (r *request) addSchema() error {
	var body struct {
		Type       string            `json:"type"`
		Data       string            `json:"schema"`
		Properties map[string]string `json:"properties"`
	}
	if err := r.decode(&body); err != nil {
		return err
	}
	if _, err := r.registry.Create(r.ctx, r.address.Topic, 0); err != nil {
		return err
	}
	version, err := r.registry.AddSchema(r.ctx, r.address.Topic, &registry.Schema{Type: body.Type, Data: []byte(body.Data), Properties: body.Properties})
	if err != nil {
		return err
	}
	return r.reply(struct {
		Version schemaVersion `json:"version"`
	}{schemaVersion{version}})
}

func (r *request) deleteSchemas() error {
	last, err := r.registry.DeleteSchemas(r.ctx, r.address.Topic)
	if err != nil {
		return err
	}
	return r.reply(schemaVersion{last})
}
