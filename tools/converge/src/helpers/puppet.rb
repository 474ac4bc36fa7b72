# Applies the resources of a Puppet catalog one at a time, on request from `store converge`.
#
# This file is loaded into `puppet apply`. It replaces the run that would follow the compilation of the
# catalog with a loop that serves requests. ../script.rs describes the protocol.
#
# Each request is a transaction over the whole catalog that skips all resources but one. So a resource that
# looks at other resources, such as a purged directory or a concatenated file, behaves as in a whole run.
#
# A second process gathers the facts and compiles the catalog once more. It serves the assertions, which are
# the requests to run a resource again. That reveals content that differs in each compilation, such as a
# timestamp or a random password.

require 'json'
require 'puppet'
require 'puppet/application/apply'

module Converge
  # The directory that holds the files and pipes of the protocol.
  SCRATCH_DIRECTORY = ENV.delete('desk')

  class << self
    # The Request that this process is serving.
    attr_accessor :request
    # Maps each resource that Puppet has generated to the declared resource that it came from.
    attr_accessor :owners

    # Forks the process for assertions, which waits here until the first process has compiled its catalog.
    def fork_assertion_process
      request_reader, request_writer = IO.pipe
      ready_reader, ready_writer = IO.pipe
      @is_assertion_process = fork.nil?
      if @is_assertion_process
        @assertion_pipe = request_reader
        @ready_pipe = ready_writer
        [request_writer, ready_reader].each(&:close)
        exit!(0) unless @assertion_pipe.gets
      else
        @assertion_pipe = request_writer
        @ready_pipe = ready_reader
        [request_reader, ready_writer].each(&:close)
      end
    end

    # Answers requests forever. Both processes call this with their own catalog.
    def serve(catalog)
      Puppet::Transaction::AdditionalResourceGenerator.prepend(GeneratorPatch)
      Puppet::Transaction.prepend(TransactionPatch)
      Puppet::Type.prepend(ResourcePatch)
      catalog.host_config = false
      self.owners = {}.compare_by_identity
      resources = catalog.resources.reject { |resource| passive?(resource) }
      if @is_assertion_process
        serve_assertions(catalog, resources)
      else
        serve_first_runs(catalog, resources)
      end
    end

    # Returns the declared resource that generated `resource`, or else `resource` itself.
    def owner(resource)
      owners.fetch(resource, resource)
    end

    # Whether a resource changes nothing and only passes events on, like a class, an anchor or a fragment.
    # (A "whit" is the placeholder with which Puppet marks the start or the end of a container.)
    def passive?(resource)
      return false if owners.key?(resource) && resource.type != :whit
      return true if %i[anchor component stage whit].include?(resource.type)

      resource.properties.empty? && %i[generate eval_generate refresh].none? { |name| resource.respond_to?(name) }
    end

    private

    # Reads all requests, and passes those for assertions on to the other process.
    def serve_first_runs(catalog, resources)
      # The two compilations must not see the same second on the clock.
      sleep(1 - Time.now.subsec)
      @assertion_pipe.puts
      raise Puppet::Error, 'the manifest does not compile a second time' unless @ready_pipe.gets

      requests = File.open("#{SCRATCH_DIRECTORY}/go", 'r+')
      answer { describe_actions(catalog, resources) }
      while requests.gets
        index, turn = File.open("#{SCRATCH_DIRECTORY}/input", &:gets).split
        resource = resources[index.to_i]
        if turn == 'again'
          @assertion_pipe.puts(JSON.generate(resource.ref))
        else
          answer { apply(catalog, resource) }
        end
      end
    end

    def serve_assertions(catalog, resources)
      @ready_pipe.puts
      while (line = @assertion_pipe.gets)
        answer do
          ref = JSON.parse(line)
          resource = resources.find { |candidate| candidate.ref == ref }
          raise Puppet::Error, "#{ref} is not in the catalog when that is compiled again" unless resource

          apply(catalog, resource)
        end
      end
      exit!(0)
    end

    # Runs the block in a child process, and reports the output and the success that the block returns.
    # Forking keeps each request from leaving anything behind, just as in separate runs of Puppet.
    def answer
      child = fork do
        output, succeeded = yield
        File.write("#{SCRATCH_DIRECTORY}/output", JSON.generate(output))
        [$stdout, $stderr].each(&:flush)
        exit!(succeeded ? 0 : 1)
      rescue StandardError => e
        Puppet.log_exception(e)
        exit!(1)
      end
      File.write("#{SCRATCH_DIRECTORY}/done", "#{Process.wait2(child).last.exitstatus || 1}\n")
    end

    # Returns the name, location and dependencies of each resource, and whether the catalog is valid.
    def describe_actions(catalog, resources)
      generator = Puppet::Transaction::AdditionalResourceGenerator.new(catalog, nil, nil)
      catalog.vertices.each { |resource| generator.generate_additional_resources(resource) }
      graph = catalog.relationship_graph
      return [nil, false] if graph.report_cycles_in_graph

      # The declared resources that a resource depends on, directly or through passive resources.
      dependencies = Hash.new do |known, resource|
        direct = graph.direct_dependencies_of(resource)
        known[resource] = direct.flat_map { |other| passive?(other) ? known[other] : owner(other) }.uniq
      end
      by_owner = graph.vertices.reject { |resource| passive?(resource) }.group_by { |resource| owner(resource) }
      actions = resources.map do |resource|
        after = by_owner[resource].flat_map { |part| dependencies[part] }.uniq - [resource]
        place = resource.file && "#{resource.file}:#{resource.line}"
        { name: resource.ref, place: place, after: after.map(&:ref) }
      end
      [actions, true]
    end

    # Applies one resource. Returns the new state of the run, and whether the resource succeeded.
    def apply(catalog, resource)
      _, state_json = File.read("#{SCRATCH_DIRECTORY}/input").split("\n", 2)
      state = state_json.empty? ? { 'applied' => [], 'notified' => [] } : JSON.parse(state_json)
      self.request = Request.new(resource, @is_assertion_process, state)
      transaction = catalog.apply
      state['applied'] |= [resource.ref]
      [state, !transaction.any_failed? && !transaction.report.resources_failed_to_generate]
    end
  end

  # A request to apply one resource. `state` travels from request to request, and has two lists of resources:
  # those that have been 'applied', and those that have been 'notified' and are waiting for their refresh.
  Request = Struct.new(:resource, :is_assertion, :state) do
    # The event manager of the transaction.
    attr_accessor :events

    # Whether the transaction should apply the resource `other`.
    #
    # In a first run, a refresh waits for its resource's own request. In an assertion, the resources that
    # have been applied are refreshed at once, so that their changes are blamed on the asserted resource.
    def includes?(other)
      # Puppet also applies internal catalogs, which create its own directories.
      return true unless other.catalog.equal?(resource.catalog)

      owner = Converge.owner(other)
      owner.equal?(resource) || (is_assertion && notified?(other) && state['applied'].include?(owner.ref))
    end

    def notified?(other)
      events.enum_for(:queued_events, other).any?
    end
  end

  # Makes `puppet apply` serve requests instead of applying its catalog.
  module ApplicationPatch
    def apply_catalog(catalog)
      Converge.serve(catalog)
    end
  end

  # Lets only the requested resource generate further resources, and records the owner of each of those.
  module GeneratorPatch
    def eval_generate(resource)
      Converge.request.includes?(resource) && super
    end

    def add_resource(resource, parent, *)
      Converge.owners[resource] = Converge.owner(parent) unless @catalog.resource(resource.ref)
      super
    end
  end

  # Keeps a skipped resource from failing the transaction because its provider is not installed yet.
  module ResourcePatch
    def suitable?
      return true if Converge.request && !Converge.request.includes?(self)

      super
    end
  end

  # Skips the resources that a request does not include, and carries notifications between requests.
  module TransactionPatch
    def evaluate(&block)
      Converge.request.events ||= event_manager
      super
    end

    def prefetch_if_necessary(resource)
      super if Converge.request.includes?(resource)
    end

    def eval_resource(resource, *)
      request = Converge.request
      if request.includes?(resource)
        was_notified = request.state['notified'].delete(resource.ref)
        if was_notified && !request.is_assertion
          event = resource.event(name: :restarted, status: 'success')
          event_manager.queue_events_for_resource(resource, resource, :refresh, [event])
        end
        super
      elsif request.notified?(resource)
        if Converge.passive?(resource)
          super
        elsif !request.is_assertion
          request.state['notified'] |= [resource.ref]
        end
      end
    end
  end
end

Puppet::Application::Apply.prepend(Converge::ApplicationPatch)
Converge.fork_assertion_process
